"""Calling a built module with NumPy arrays.

A run leaves Python's own code cold in the caches, where TVM's `copyfrom` and `numpy` take several
percent of a small model's time. So NumPy does the copying, on memory that both can see.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from calib.backends.per_shape import ShapeError
from calib.backends.tvm.coverage import REFUSAL
from calib.backends.tvm_threads import use_threads
from calib.errors import BackendError

INPUT_ALIGNMENT = 16  # NumPy's, and all that calib's own builds assume.
_ALIGNMENT = 64  # TVM's.
_COPIED_BYTES = 64 * 1024  # A smaller input takes longer to wrap than to copy.
_FIRST_USER_TYPE = 256  # DLPack carries only NumPy's own types, whose numbers are lower.


class Machine:
    """Runs a built module.

    With `lends`, outputs are views of TVM's memory, to spare copying a KV cache. Large inputs
    are read in place, unless the module `is_foreign`: a user's own may write to them.
    """

    def __init__(
        self, executable: Any, threads: int | None, lends: bool = False, is_foreign: bool = False
    ) -> None:
        self.executable = executable
        self.vm = VirtualMachine(executable, tvm.cpu())
        self._main = self.vm["main"]
        self._buffers: dict[int, tuple[np.ndarray, Any]] = {}  # By input, as NumPy and TVM see it.
        self._threads, self._lends, self._is_foreign = threads, lends, is_foreign

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        use_threads(self._threads)
        try:
            tensors = [self._tensor(index, array) for index, array in enumerate(inputs)]
            outputs = self._main(*tensors)
        except (RuntimeError, ValueError) as error:
            kind = ShapeError if str(error).startswith(REFUSAL) else BackendError
            raise kind(f"TVM cannot run the model: {error}") from error
        if not self._lends:
            return list(map(_copy_of, outputs))
        arrays, taken = [], {tensor.data_ptr() for tensor in tensors}
        for output in outputs:
            is_own = (address := output.data_ptr()) not in taken
            arrays.append(np.from_dlpack(output) if is_own else _copy_of(output))
            taken.add(address)
        return arrays

    def _tensor(self, index: int, array: np.ndarray) -> Any:
        if not array.size or array.dtype.num >= _FIRST_USER_TYPE:
            return tvm.runtime.tensor(array)
        is_worth_it = self._lends or array.nbytes > _COPIED_BYTES
        if is_worth_it and array.flags.carray and not self._is_foreign:
            with contextlib.suppress(RuntimeError):  # It is not aligned.
                return tvm_ffi.from_dlpack(array, require_alignment=INPUT_ALIGNMENT)
        buffer, tensor = self._buffers.get(index, (None, None))
        if buffer is None or buffer.shape != array.shape or buffer.dtype != array.dtype:
            buffer = _aligned_like(array)
            tensor = tvm.runtime.from_dlpack(buffer)
            self._buffers[index] = buffer, tensor
        buffer[...] = array
        return tensor


def _aligned_like(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)


def _copy_of(tensor: Any) -> np.ndarray:
    try:
        return np.from_dlpack(tensor).copy()
    except (BufferError, RuntimeError):  # A type that NumPy does not know, such as bfloat16.
        return tensor.numpy()
