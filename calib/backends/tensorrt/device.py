"""Memory, streams and events on the GPU, through `cuda-bindings`."""

import ctypes
import math
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import numpy as np

from calib.errors import BackendError, BackendUnavailableError
from calib.signature import Shape

DRIVER_REMEDY = (
    "calib's tensorrt extra installs CUDA 13, which needs NVIDIA driver 580 or later; on an older "
    "one, pip uninstall tensorrt and the tensorrt-cu13 packages, then pip install tensorrt-cu12 "
    '"cuda-bindings<13"'
)


def require_gpu() -> None:
    """Raise `BackendUnavailableError` unless CUDA can use a GPU."""
    try:
        count = _call("cudaGetDeviceCount")
    except ImportError as error:
        raise BackendUnavailableError(
            f"cuda-bindings cannot be imported ({error}); run pip install cuda-bindings"
        ) from error
    except (BackendError, RuntimeError) as error:  # The bindings raise if they find no library.
        remedy = f". {DRIVER_REMEDY}" if "driver" in str(error).lower() else ""
        raise BackendUnavailableError(f"no usable NVIDIA GPU ({error}){remedy}") from error
    if not count:
        raise BackendUnavailableError("no NVIDIA GPU")


def _runtime() -> Any:
    return import_module("cuda.bindings.runtime")


def _call(function: str, *arguments: Any) -> Any:
    """Call a CUDA function, and raise the error that it would only return."""
    status, *results = getattr(_runtime(), function)(*arguments)
    if status.value != 0:
        raise BackendError(f"{function} failed with {status.name}")
    return results[0] if results else None


class Stream:
    """A queue of work for the GPU, with a stopwatch."""

    def __init__(self) -> None:
        with ExitStack() as resources:
            self.handle = _call("cudaStreamCreate")
            resources.callback(_call, "cudaStreamDestroy", self.handle)
            self._events = []
            for _ in ("start", "end"):
                self._events.append(_call("cudaEventCreate"))
                resources.callback(_call, "cudaEventDestroy", self._events[-1])
            self._resources = resources.pop_all()

    @property
    def address(self) -> int:
        """The stream as TensorRT takes it."""
        try:
            return import_module("cuda.bindings.utils").get_cuda_native_handle(self.handle)
        except (ImportError, AttributeError):  # Before cuda-bindings 13.
            return int(self.handle)

    def wait(self) -> None:
        _call("cudaStreamSynchronize", self.handle)

    def seconds(self, enqueue: Callable[[], None]) -> float:
        """How long the GPU takes over the work that `enqueue` puts on this stream."""
        start, end = self._events
        _call("cudaEventRecord", start, self.handle)
        enqueue()
        _call("cudaEventRecord", end, self.handle)
        self.wait()
        return _call("cudaEventElapsedTime", start, end) / 1000

    def close(self) -> None:
        self._resources.close()


class Buffer:
    """Device memory with a page-locked twin on the host. Both grow as needed."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.shape: Shape = (0,)
        self.address = self._host = self._capacity = 0
        self._resources = ExitStack()

    def reserve(self, size: int) -> None:
        size = max(size, 1)  # TensorRT wants an address even for an empty tensor.
        if size > self._capacity:
            self.close()
            self.address = int(_call("cudaMalloc", size))
            self._resources.callback(_call, "cudaFree", self.address)
            self._host = int(_call("cudaMallocHost", size))
            self._resources.callback(_call, "cudaFreeHost", self._host)
            self._capacity = size

    def resize(self, shape: Shape) -> None:
        self.shape = shape
        self.reserve(self._size)

    def fill(self, array: np.ndarray) -> None:
        """Put an array on the host's side, ready for `upload`."""
        self.resize(array.shape)
        self.host[...] = array

    @property
    def host(self) -> np.ndarray:
        """A view that is valid until the buffer grows or closes."""
        memory = (ctypes.c_char * self._size).from_address(self._host)
        return np.frombuffer(memoryview(memory), self.dtype).reshape(self.shape)

    def upload(self, stream: Stream) -> None:
        kind = _runtime().cudaMemcpyKind.cudaMemcpyHostToDevice
        _call("cudaMemcpyAsync", self.address, self._host, self._size, kind, stream.handle)

    def download(self, stream: Stream) -> None:
        kind = _runtime().cudaMemcpyKind.cudaMemcpyDeviceToHost
        _call("cudaMemcpyAsync", self._host, self.address, self._size, kind, stream.handle)

    def close(self) -> None:
        self.address = self._host = self._capacity = 0
        self._resources.close()

    @property
    def _size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize
