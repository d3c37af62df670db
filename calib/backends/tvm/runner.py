"""Run a model on the Relax VM, compiling it once for each set of input shapes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import tvm
from tvm import relax

from calib.backends.base import Program
from calib.backends.per_shape import Machine, PerShapeRunner
from calib.backends.tvm.compiler import compile_model
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.threads import use_threads
from calib.errors import BackendError
from calib.signature import TensorSpec


class _Machine:
    """A VM for one set of shapes, with input buffers that have the alignment TVM needs."""

    def __init__(
        self, executable: relax.VMExecutable, inputs: Sequence[TensorSpec], threads: int | None
    ) -> None:
        self._vm = relax.VirtualMachine(executable, tvm.cpu())
        self._main = self._vm["main"]
        self._buffers = [tvm.runtime.empty(spec.shape, spec.dtype.name) for spec in inputs]
        self._threads = threads

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        use_threads(self._threads)
        try:
            for buffer, array in zip(self._buffers, inputs, strict=True):
                buffer.copyfrom(array)
            return [output.numpy() for output in self._main(*self._buffers)]
        except (RuntimeError, ValueError) as error:
            raise BackendError(f"TVM cannot run the model: {error}") from error


class TvmRunner(PerShapeRunner):
    def __init__(self, program: Program, cpu: Cpu, threads: int | None) -> None:
        self._model: ir.Model | None = ir.load(program.graph)
        self._cpu = cpu
        self._threads = threads
        super().__init__(program)

    def _build(self, inputs: Sequence[TensorSpec]) -> Machine:
        assert self._model is not None
        return _Machine(compile_model(self._model, inputs, self._cpu), inputs, self._threads)

    def close(self) -> None:
        super().close()
        self._model = None
