"""The small interface that every backend implements."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from calib.data.conform import conform_inputs, refuse_fixed_inputs
from calib.errors import BackendUnavailableError, OptionError, how_to_install
from calib.signature import Shape, ShapeRange, TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

    from calib.backends.export import Export
    from calib.calibration import Calibration
    from calib.graph import Model
    from calib.plan.placement import Placement

AnyRunner = TypeVar("AnyRunner", bound="Runner")
_packages_by_module = cache(metadata.packages_distributions)


@dataclass(frozen=True)
class Program:
    """All that a backend needs to build a model. It is plain data, so it can cross processes."""

    graph: Path  # An ONNX file: the float model, or the backend's own Q/DQ export of it.
    precision: str
    inputs: tuple[TensorSpec, ...]
    shapes: Mapping[str, ShapeRange]
    target: str | None = None
    # For each input, the values from which test inputs are drawn. Without them no build is checked.
    probe: Mapping[str, Sequence[float]] | None = field(default=None, repr=False)

    def at(self, shapes: Sequence[Shape]) -> Program:
        """The same program for just these shapes, one for each input."""
        given = zip(self.inputs, shapes, strict=True)
        return replace(self, shapes={spec.name: ShapeRange(x, x, x) for spec, x in given})


class Runner(ABC):
    """A built model. Call it with one array per input; it returns one array per output."""

    _fixed_inputs: Sequence[str] = ()  # The model's inputs that are constants in this build.

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self.inputs = tuple(inputs)

    def __call__(self, inputs: Sequence[np.ndarray] | Mapping[str, np.ndarray]) -> list[np.ndarray]:
        if isinstance(inputs, Mapping):
            refuse_fixed_inputs([name for name in self._fixed_inputs if name in inputs])
        return self._run(conform_inputs(inputs, self.inputs))

    def time(self, inputs: Sequence[np.ndarray], iterations: int) -> list[float]:
        """The seconds that each of `iterations` runs took."""
        arrays = conform_inputs(inputs, self.inputs)
        seconds = []
        for _ in range(iterations):
            start = time.perf_counter()
            self._run(arrays)
            seconds.append(time.perf_counter() - start)
        return seconds

    @abstractmethod
    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Run on contiguous arrays that fit the model. The caller owns the outputs."""

    @abstractmethod
    def close(self) -> None:
        """Free what the runner holds."""

    def __enter__(self: AnyRunner) -> AnyRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Backend(ABC):
    """A compiler or runtime. Constructing one imports no framework."""

    name: ClassVar[str]
    schemes: tuple[str, ...] = ("asymmetric", "symmetric")  # The best comes first.
    precisions: tuple[str, ...] = ("fp32", "int8")
    targets: tuple[str, ...] | None = None  # The targets that it knows. `None` accepts any.
    # Whether one build takes every shape that the model does, and not only the opt shapes.
    builds_for_any_shape: bool = False
    # Whether the saved file has separate code for dynamic shapes, which needs its own check.
    saves_free_axes: bool = False
    # Whether, where it cannot run, its graph on a reference runtime still gives its accuracy.
    can_be_simulated: bool = False
    module: ClassVar[str]  # The module that must be importable.
    extra: ClassVar[str | None] = None  # The extra of calib that installs it.
    unused_modules: ClassVar[tuple[str, ...]] = ()  # Hidden while a child imports `module`.

    def __init__(self, *, label: str | None = None) -> None:
        self.label = label or self.name

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that make this backend again in another process."""
        return {"label": self.label}

    def require(self) -> None:
        """Raise `BackendUnavailableError`, with the remedy, unless the backend can run here."""
        if not _is_installed(self.module):
            # A plugin's module is no part of calib, and installing calib would not bring it.
            remedy = how_to_install(self.extra) if self.extra else "this backend needs it"
            raise BackendUnavailableError(f"{self.module} is not installed; {remedy}")

    def interpreter(self) -> str | None:
        """The Python that this backend's child processes run in, if it is not this one."""
        return None

    def versions(self) -> dict[str, str]:
        """The installed versions of the packages behind this backend."""
        packages = _packages_by_module().get(self.module, [])
        return {package: metadata.version(package) for package in packages}

    def knows(self, target: str) -> bool:
        return self.targets is None or target in self.targets

    def own_target(self, target: str | None) -> str | None:
        """The target if this backend knows it, else `None`: it may be meant for another backend."""
        return target if target is not None and self.knows(target) else None

    @abstractmethod
    def placement(self, target: str | None) -> Placement:
        """The kernels that this backend has, from which its plans are made."""

    def respell(self, model: ir.Model, excluded: Collection[str]) -> None:  # noqa: B027
        """Rewrite whatever the runtime would get wrong, in the graph that is about to be written.

        `excluded` are the nodes that must compute in float, `w8` layers among them.
        """

    def finish_export(self, export: Export, model: Model, calibration: Calibration) -> Export:
        """Rewrite the exported graph, or put more files beside it, before anything is built."""
        return export

    @abstractmethod
    def open(self, program: Program, threads: int | None) -> Runner:
        """Build the program for running in this process."""

    @abstractmethod
    def save(self, program: Program, path: Path) -> None:
        """Write what a user would deploy. The caller makes the write atomic."""

    def open_saved(self, program: Program, path: Path) -> Runner:
        """Load what `save` wrote, to check it. By default the program is built once more."""
        return self.open(program, None)

    def follows_graph(self, program: Program) -> bool:
        """Whether a build quantizes where `program.graph` does. If not, only shapes are checked."""
        return True

    def check_mark(self, program: Program) -> Path | None:
        """The cache file that records that the build for the opt shapes passed its check."""
        return None

    def relax_module(self, program: Program, stage: str) -> Any:
        """For a backend that compiles through Relax, the module before or after its passes."""
        raise OptionError(
            f'a model quantized for {self.name} has no Relax module; quantize it with backend="tvm"'
        )

    def stand_in(self) -> Backend | None:
        """The backend that runs simulated rows, if plain ONNX Runtime would not be faithful."""
        return None


def _is_installed(module: str) -> bool:
    try:
        return util.find_spec(module) is not None
    except ModuleNotFoundError:  # For a dotted name, the package above it is imported.
        return False
