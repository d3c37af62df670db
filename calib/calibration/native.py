"""Models that are held in one backend's own form, and so have no ONNX graph."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from calib.calibrators import Range
from calib.data import Recording
from calib.errors import BackendUnavailableError
from calib.interface import lookup
from calib.signature import TensorSpec
from calib.stats import TensorStatistics


class NativeModel(ABC):
    """A float model that only its own backend can run, and quantize symmetrically."""

    name: str
    backend: ClassVar[str]
    suffix: ClassVar[str]  # The file suffix, by which the backend tells its own files from ONNX.
    fingerprint: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    fixed_inputs: Sequence[str] = ()
    module = None  # Unlike a `Model`, it never comes from torch.

    def require(self, backend: str) -> None:
        """Raise `BackendUnavailableError` for any backend but the model's own."""
        if backend != self.backend:
            raise BackendUnavailableError(
                f"{backend} needs an ONNX model; {self.name} runs only on {self.backend}"
            )

    @abstractmethod
    def collect(self, recording: Recording) -> dict[str, TensorStatistics]:
        """Statistics of the tensors that `write_int8` needs a range for."""

    @abstractmethod
    def write_float(self, path: Path) -> None:
        """Write the model for its backend to build."""

    @abstractmethod
    def write_int8(
        self, path: Path, ranges: Mapping[str, Range], target: str | None
    ) -> dict[str, str]:
        """Write the quantized model. Returns the layers that stayed float, with the reasons."""


def as_native(source: Any) -> NativeModel | None:
    """A Relay `(mod, params)` or bare module as a model; `None` for any other source."""
    mod, params = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    if "tvm.relay" not in sys.modules or not isinstance(mod, sys.modules["tvm"].IRModule):
        return None
    relay: Any = lookup.backend("relay")
    return relay.native_model(mod, params)
