"""A Relax module of the user's own, as a row of a comparison."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.backends.export import Export
from calib.backends.tvm.backend import TvmBackend, cpu_here
from calib.calibration import Calibration
from calib.data.batch import batch_dimension
from calib.errors import OptionError
from calib.graph import Model
from calib.graph.relax import is_relax
from calib.interface.base import Program, Runner
from calib.signature import TensorSpec

if TYPE_CHECKING:
    from calib.backends.tvm.stored_module import StoredModule

_PRECISIONS = ("int8", "fp32")


class _TemporaryPath(str):
    """A path that goes to a child as text. Its file lasts while any backend holds it."""


def row(module: Any, *, label: str = "module", precision: str = "int8") -> "OwnModule":
    """A module to list among the `backends` of `compare`, which builds it as `build` does.

    Args:
        module: An `IRModule`, or `(module, params)`, with the model's inputs and outputs in order.
        label: The name of its row.
        precision: `"int8"`, or `"fp32"` for a float module. The gate judges it as such.
    """
    if not is_relax(module):
        raise OptionError(f"a row needs a Relax IRModule, not {type(module).__name__}")
    if precision not in _PRECISIONS:
        raise OptionError(f"unknown precision {precision!r}; choose from {', '.join(_PRECISIONS)}")
    from calib.backends.tvm.stored_module import store

    folder = tempfile.mkdtemp(prefix="calib-")
    file = _TemporaryPath(Path(folder, "module.json"))
    weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
    store(module, Path(file))
    return OwnModule(file=file, label=label, precision=precision)


@dataclass(frozen=True)
class _ModuleExport(Export):
    constant_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return self.constant_bytes


class OwnModule(TvmBackend):
    """Runs the module in `file`, whatever model it is given. Its builds are never cached."""

    def __init__(self, *, file: str, label: str, precision: str) -> None:
        super().__init__(label=label)
        self._file, self.precisions = file, (precision,)

    @property
    def options(self) -> dict[str, Any]:
        return {"file": self._file, "label": self.label, "precision": self.precisions[0]}

    @property
    def batch_size(self) -> int | None:
        """The module's batch size, if it is fixed."""
        size = batch_dimension(self._stored.inputs)
        return size if isinstance(size, int) else None

    @cached_property
    def _stored(self) -> "StoredModule":
        from calib.backends.tvm.stored_module import StoredModule

        return StoredModule(Path(self._file))

    def finish_export(self, export: Export, model: Model, calibration: Calibration) -> Export:
        """Check the module's inputs and outputs, and drop calib's plan, which does not apply."""
        program = export.program
        timed = [replace(spec, shape=program.shapes[spec.name].opt) for spec in model.inputs]
        self._check("input", self._stored.inputs, timed)
        self._check("output", self._stored.outputs, model.outputs)
        return _ModuleExport(replace(program, probe=None), constant_bytes=self._stored.size_bytes)

    def _check(self, side: str, found: list[TensorSpec], wanted: Sequence[TensorSpec]) -> None:
        if len(found) != len(wanted):
            raise OptionError(
                f"the module {self.label!r} has {len(found)} {side}s, and the model {len(wanted)}"
            )
        for ours, theirs in zip(found, wanted, strict=True):
            if not _agree(ours, theirs):
                raise OptionError(
                    f"the module {self.label!r} has {ours} for the {side} {theirs.name!r}, "
                    f"which is {theirs} in this comparison"
                )

    def open(self, program: Program, threads: int | None) -> Runner:
        self.require()
        from calib.backends.tvm.stored_module import ModuleRunner

        return ModuleRunner(self._stored, program, cpu_here(program), threads)

    def check_mark(self, program: Program) -> None:
        return None

    def save(self, program: Program, path: Path) -> None:
        raise OptionError(f"{self.label!r} is only a row; build the module with calib.relax.build")


def _agree(first: TensorSpec, second: TensorSpec) -> bool:
    """Whether some tensor fits both."""
    if first.shape is None or second.shape is None:
        return first.dtype == second.dtype
    pairs = zip(first.shape, second.shape, strict=False)
    same_sizes = all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs)
    return (first.dtype, len(first.shape)) == (second.dtype, len(second.shape)) and same_sizes
