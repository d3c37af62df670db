"""The user's own torch module as a runner: the baseline that they already know."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from calib.errors import BackendError
from calib.graph import torch_export
from calib.graph.torch_outputs import named_tensors
from calib.interface.base import Runner
from calib.signature import TensorSpec

LABEL = "torch-eager"


class EagerRunner(Runner):
    """Runs the module in eval mode. Between calls, it and torch are as the user left them."""

    def __init__(self, module: Any, inputs: Sequence[TensorSpec], threads: int) -> None:
        super().__init__(inputs)
        self._module = module
        self._threads = threads
        self._names = [spec.name for spec in inputs]
        self._device = next((parameter.device for parameter in module.parameters()), "cpu")

    @property
    def size_bytes(self) -> int:
        return sum(x.nbytes for x in (*self._module.parameters(), *self._module.buffers()))

    def __call__(self, inputs: Any) -> list[np.ndarray]:
        with self._inference():
            return super().__call__(inputs)

    def time(self, inputs: Sequence[np.ndarray], iterations: int) -> list[float]:
        with self._inference():
            return super().time(inputs, iterations)

    def close(self) -> None:
        """The module is the user's, so there is nothing to free."""

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        import torch

        # Copies, since a module may work in place and other rows read the same arrays.
        tensors = [torch.tensor(array, device=self._device) for array in inputs]
        outputs = named_tensors(torch_export.call(self._module, self._names, tensors))
        return [tensor.numpy(force=True).copy() for _, tensor in outputs]

    @contextmanager
    def _inference(self) -> Iterator[None]:
        import torch

        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(self._threads)
            with torch_export.evaluating(self._module), torch.no_grad():
                yield
        except Exception as error:  # The user's code runs in there, and may raise anything.
            raise BackendError(f"{type(error).__name__}: {error}") from error
        finally:
            torch.set_num_threads(threads)
