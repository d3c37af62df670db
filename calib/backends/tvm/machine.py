"""Calling a built module with NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

from calib.backends.per_shape import ShapeError
from calib.backends.tvm.coverage import REFUSAL
from calib.backends.tvm_threads import use_threads
from calib.errors import BackendError

_ALIGNMENT = 64  # Of the tensors that TVM's code reads.


class Machine:
    """Runs a built module.

    With `lends`, outputs are views of TVM's memory, to spare copying a KV cache.
    """

    def __init__(self, executable: Any, threads: int | None, lends: bool = False) -> None:
        self.executable = executable
        self.vm = VirtualMachine(executable, tvm.cpu())
        self._main = self.vm["main"]
        self._buffers: dict[int, tuple[tuple[int, ...], Any]] = {}  # By input, with their shapes.
        self._threads, self._lends = threads, lends

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        use_threads(self._threads)
        try:
            tensors = [self._tensor(index, array) for index, array in enumerate(inputs)]
            outputs = self._main(*tensors)
        except (RuntimeError, ValueError) as error:
            kind = ShapeError if str(error).startswith(REFUSAL) else BackendError
            raise kind(f"TVM cannot run the model: {error}") from error
        if not self._lends:
            return [output.numpy() for output in outputs]
        arrays, taken = [], {tensor.data_ptr() for tensor in tensors}
        for output in outputs:
            is_own = (address := output.data_ptr()) not in taken
            arrays.append(np.from_dlpack(output) if is_own else output.numpy())
            taken.add(address)
        return arrays

    def _tensor(self, index: int, array: np.ndarray) -> Any:
        if (
            self._lends
            and array.size
            and array.flags.carray
            and array.ctypes.data % _ALIGNMENT == 0
        ):
            return tvm.runtime.from_dlpack(array)
        shape, buffer = self._buffers.get(index, (None, None))
        if buffer is None or shape != array.shape:
            buffer = tvm.runtime.empty(array.shape, array.dtype.name)
            self._buffers[index] = array.shape, buffer
        return buffer.copyfrom(array)
