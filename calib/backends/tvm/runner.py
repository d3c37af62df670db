"""Run a model on the Relax VM, compiling it once for each set of input shapes."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.base import Program, Runner
from calib.backends.tvm.compiler import compile_model
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.threads import use_threads
from calib.errors import BackendError
from calib.signature import Shape, TensorSpec

# Each executable holds its own packed weights, so the least recently used one makes room.
_KEPT_EXECUTABLES = 16


class _Machine:
    """A VM for one set of shapes, with input buffers that have the alignment TVM needs."""

    def __init__(self, executable: relax.VMExecutable, inputs: Sequence[TensorSpec]) -> None:
        self._vm = relax.VirtualMachine(executable, tvm.cpu())
        self._main = self._vm["main"]
        self._buffers = [tvm.runtime.empty(spec.shape, spec.dtype.name) for spec in inputs]

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for buffer, array in zip(self._buffers, inputs, strict=True):
            buffer.copyfrom(array)
        return [output.numpy() for output in self._main(*self._buffers)]


class TvmRunner(Runner):
    def __init__(self, program: Program, cpu: Cpu, threads: int | None) -> None:
        super().__init__(program.inputs)
        self._model: ir.Model | None = ir.load(program.graph)
        self._cpu = cpu
        self._threads = threads
        self._machines: dict[tuple[Shape, ...], _Machine] = {}
        self._lock = threading.Lock()
        self._machine(tuple(tuple(program.shapes[spec.name].opt) for spec in self.inputs))

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            machine = self._machine(tuple(array.shape for array in inputs))
            use_threads(self._threads)
            try:
                return machine(inputs)
            except (RuntimeError, ValueError) as error:
                raise BackendError(f"TVM cannot run the model: {error}") from error

    def close(self) -> None:
        self._model = None
        self._machines.clear()

    def _machine(self, shapes: tuple[Shape, ...]) -> _Machine:
        if self._model is None:
            raise BackendError("This runner is closed.")
        machine = self._machines.pop(shapes, None)
        if machine is None:
            given = zip(self.inputs, shapes, strict=True)
            inputs = [replace(spec, shape=shape) for spec, shape in given]
            machine = _Machine(compile_model(self._model, inputs, self._cpu), inputs)
        self._machines[shapes] = machine
        if len(self._machines) > _KEPT_EXECUTABLES:
            del self._machines[next(iter(self._machines))]
        return machine
