"""Running and timing an engine."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from calib.backends.tensorrt.callbacks import Callbacks
from calib.backends.tensorrt.device import Buffer, Stream
from calib.backends.tensorrt.library import Library
from calib.backends.tensorrt.profiles import engine_shapes
from calib.data.conform import conform_inputs
from calib.errors import BackendError, DataError
from calib.graph.editing import name_of
from calib.graph.storage import read_onnx
from calib.interface.base import Program, Runner
from calib.signature import TensorSpec


class TensorRTRunner(Runner):
    def __init__(self, library: Library, plan: bytes, program: Program, transfers: bool) -> None:
        super().__init__(program.inputs)
        self._library, self._transfers = library, transfers
        self._shapes = engine_shapes(program)
        self._callbacks = Callbacks()
        self._allocators: dict[str, Any] = {}
        # An engine has an order of its own, and before TensorRT 10 no int64.
        self._outputs = [
            (name_of(value), None if value.dtype is None else value.dtype.numpy())
            for value in read_onnx(program.graph).graph.outputs
        ]
        self._runtime = library.create("Runtime")
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise library.error("load the engine")
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise library.error("create an execution context")

        self._resources = ExitStack()
        self._buffers: dict[str, Buffer] = {}
        for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
            dtype = np.dtype(library.trt.nptype(self._engine.get_tensor_dtype(name)))
            self._buffers[name] = self._resources.enter_context(closing(Buffer(dtype)))
        self._stream = self._resources.enter_context(closing(Stream()))

    def time(self, inputs: Sequence[np.ndarray], iterations: int) -> list[float]:
        """The seconds between two CUDA events around each run, with or without its copies."""
        self(inputs)  # This leaves the inputs bound, and on the device.
        work = self._copy_and_execute if self._transfers else self._execute
        return [self._stream.seconds(work) for _ in range(iterations)]

    def close(self) -> None:
        self._context = self._engine = self._runtime = None  # Each needs the next to be alive.
        self._resources.close()

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        if self._context is None:
            raise BackendError("This runner is closed.")
        for spec, array in zip(self.inputs, inputs, strict=True):
            self._bind_input(spec.name, array)
        for name, _ in self._outputs:
            self._bind_output(name)
        try:
            self._copy_and_execute()
        finally:
            self._stream.wait()
        return [np.array(self._buffers[name].host, dtype) for name, dtype in self._outputs]

    def _bind_input(self, name: str, array: np.ndarray) -> None:
        low, _, high = self._shapes[name]
        if not all(a <= size <= b for a, size, b in zip(low, array.shape, high, strict=True)):
            raise DataError(
                f"Input {name!r} got {list(array.shape)}, but the engine was built for {list(low)} "
                f"to {list(high)}. Give shapes={{{name!r}: (min, opt, max)}} to widen that."
            )
        buffer = self._buffers[name]
        buffer.fill(*conform_inputs([array], [TensorSpec(name, buffer.dtype, None)]))
        if not self._context.set_input_shape(name, array.shape):
            raise self._library.error(f"take the shape {list(array.shape)} for {name!r}")
        self._bind(name)

    def _bind_output(self, name: str) -> None:
        shape = tuple(self._context.get_tensor_shape(name))
        if min(shape, default=0) >= 0:
            self._buffers[name].resize(shape)
            self._bind(name)
        elif name not in self._allocators:
            allocator = _allocator(self._library.trt, self._buffers[name], self._callbacks)
            if not self._context.set_output_allocator(name, allocator):
                raise self._library.error(f"take an allocator for {name!r}")
            self._allocators[name] = allocator

    def _bind(self, name: str) -> None:
        if not self._context.set_tensor_address(name, self._buffers[name].address):
            raise self._library.error(f"take an address for {name!r}")

    def _copy_and_execute(self) -> None:
        for spec in self.inputs:
            self._buffers[spec.name].upload(self._stream)
        self._execute()
        for name, _ in self._outputs:
            self._buffers[name].download(self._stream)

    def _execute(self) -> None:
        enqueued = self._context.execute_async_v3(self._stream.address)
        self._callbacks.check()
        if not enqueued:
            raise self._library.error("run the engine")


def _allocator(trt: Any, buffer: Buffer, callbacks: Callbacks) -> Any:
    """An allocator for an output whose shape depends on values, as after NonZero."""

    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, name: str, memory: int, size: int, *ignored: int) -> int:
            callbacks.call(buffer.reserve, size)
            return 0 if callbacks.failed else buffer.address

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Iterable[int]) -> None:
            callbacks.call(buffer.resize, tuple(shape))

    return Allocator()
