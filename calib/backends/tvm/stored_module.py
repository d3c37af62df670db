"""Carrying a user's module to another process, and running it there."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from calib.backends.tvm.compiler import build_module
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.machine import Machine
from calib.data import Batch
from calib.data.batch import batch_dimension
from calib.data.rebatch import fit_batch
from calib.errors import BackendError, OptionError
from calib.graph.relax.convention import Convention
from calib.graph.relax.entry import find_entry
from calib.graph.relax.symbols import dimensions
from calib.interface.base import Program, Runner
from calib.signature import Shape, TensorSpec

_KEPT_BUILDS = 16


def store(source: Any, path: Path) -> None:
    """Write the module with its weights as constants, and a `main` that gives a flat tuple."""
    entry = find_entry(source)
    weights = {parameter: relax.const(x, x.dtype.name) for parameter, x in entry.weights.items()}
    module = entry.module.clone()
    module[entry.name] = entry.function.without_attr("params").bind_params(weights)
    count = len(list(_tensor_types(entry.function.ret_ty)))
    flat = Convention("main", tuple(each.name for each in entry.inputs), (None,) * count)
    path.write_text(tvm.ir.save_json(flat.apply(module, entry.name)), encoding="utf-8")


class StoredModule:
    def __init__(self, path: Path) -> None:
        self.module = tvm.ir.load_json(path.read_text(encoding="utf-8"))
        main = self.module["main"]
        self.inputs = [_spec(each.name, each.ty) for each in main.params]
        self.outputs = [_spec("", each) for each in main.ret_ty.fields]

    @property
    def size_bytes(self) -> int:
        """The total size of the module's constants."""
        sizes = {}

        def note(expression: Any) -> None:
            if isinstance(getattr(expression, "value", None), tvm.runtime.Tensor):
                sizes[expression] = expression.value.numpy().nbytes

        for function in self.module.functions.values():
            if isinstance(function, relax.Function):
                relax.analysis.post_order_visit(function, note)
        return sum(sizes.values())

    def at(self, shapes: tuple[Shape, ...]) -> tvm.IRModule:
        """The module specialised for these shapes, as calib's own is for the opt shapes."""
        module, main = self.module.clone(), self.module["main"]
        sizes = {
            symbol: size
            for parameter, shape in zip(main.params, shapes, strict=True)
            for symbol, size in zip(dimensions(parameter.ty) or (), shape, strict=False)
            if isinstance(symbol, tvm.ir.Var)
        }
        module["main"] = main.bind_symbolic_vars(sizes)
        return module


class ModuleRunner(Runner):
    """Builds for each set of shapes on its first use. A short batch is filled up if need be."""

    def __init__(
        self, stored: StoredModule, program: Program, cpu: Cpu, threads: int | None
    ) -> None:
        super().__init__(program.inputs)
        self._specs = stored.inputs

        @lru_cache(_KEPT_BUILDS)
        def machine(shapes: tuple[Shape, ...]) -> Machine:
            given = list(zip(stored.inputs, shapes, strict=True))
            for spec, shape in given:
                if not spec.admits(shape):
                    raise BackendError(
                        f"the module takes only {spec} for {spec.name!r}, and the data has "
                        f"{list(shape)}; give data of that one shape"
                    )
            return Machine(build_module(stored.at(shapes), cpu), threads, is_foreign=True)

        self._machine = machine
        machine(tuple(tuple(program.shapes[spec.name].opt) for spec in program.inputs))

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        full, rows = batch_dimension(self._specs), len(inputs[0]) if inputs[0].ndim else None
        if rows and isinstance(full, int) and rows < full:
            filled = next(fit_batch(Batch(inputs, None, rows), self._specs)).inputs
            return [x[:rows] if x.shape[:1] == (full,) else x for x in self._call(filled)]
        return self._call(inputs)

    def _call(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._machine(tuple(x.shape for x in inputs))(inputs)

    def close(self) -> None:
        self._machine.cache_clear()


def _tensor_types(declared: Any) -> Iterator[relax.TensorType]:
    if isinstance(declared, relax.TupleType):
        for field in declared.fields:
            yield from _tensor_types(field)
    elif isinstance(declared, relax.TensorType) and declared.dtype:
        yield declared
    else:
        raise OptionError(f"the module of a row must return tensors, not {declared}")


def _spec(name: str, declared: relax.TensorType) -> TensorSpec:
    sizes = dimensions(declared) or ["?"] * declared.ndim
    shape = tuple(x.value if isinstance(x, tvm.tirx.IntImm) else str(x) for x in sizes)
    return TensorSpec(name, np.dtype(str(declared.dtype)), shape if declared.ndim >= 0 else None)
