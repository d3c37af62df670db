"""`cuda.bindings.runtime`, with streams that do nothing until they are synchronized."""

import ctypes
import enum
import itertools
from types import SimpleNamespace

import numpy as np

COPY_MS = 1
Status = enum.Enum(
    "cudaError_t",
    {"cudaSuccess": 0, "cudaErrorMemoryAllocation": 2, "cudaErrorInsufficientDriver": 35},
)
OK = Status.cudaSuccess


class Gpu:
    cudaMemcpyKind = enum.Enum("cudaMemcpyKind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost")

    def __init__(self, count):
        self.count, self.full, self.violations = count, False, []
        self.clock_ms = 0  # Advanced by work, so timings are exact.
        self._device, self._host, self._streams, self._events = {}, {}, {}, {}
        self._addresses = itertools.count(1 << 60, 1 << 40)  # Unreadable from the host.

    @property
    def held(self):
        return [*self._device, *self._host, *self._streams, *self._events]

    def demand(self, condition, violation):
        if not condition:
            self.violations.append(violation)
            raise AssertionError(violation)

    def view(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.demand(address in self._device, "not a live device address")
        self.demand(size <= len(self._device[address]), "out of bounds on the device")
        return self._device[address][:size].view(dtype).reshape(shape)

    def enqueue(self, stream, work, milliseconds):
        self.demand(type(stream) is int and stream in self._streams, "not a stream's address")
        self._streams[stream].append((work, milliseconds))

    def get_cuda_native_handle(self, handle):
        return handle.address

    def cudaGetDeviceCount(self):
        return OK, self.count

    def cudaMalloc(self, size):
        if self.full:
            return Status.cudaErrorMemoryAllocation, None
        if size == 0:
            return OK, 0
        address = next(self._addresses)
        self._device[address] = np.full(size, 0xFF, np.uint8)
        return OK, address

    def cudaMallocHost(self, size):
        memory = np.full(size, 0xFF, np.uint8)
        self._host[memory.ctypes.data] = memory
        return OK, memory.ctypes.data

    def cudaFree(self, address):
        return self._release(self._device, address)

    def cudaFreeHost(self, address):
        return self._release(self._host, address)

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        up = kind is self.cudaMemcpyKind.cudaMemcpyHostToDevice
        device, host = (target, source) if up else (source, target)

        def copy():
            self.demand(size <= len(self._host.get(host, ())), "out of bounds on the host")
            there = self.view(device, (size,), np.uint8).ctypes.data
            ctypes.memmove(*((there, host) if up else (host, there)), size)

        self.enqueue(stream.address, copy, COPY_MS)
        return (OK,)

    def cudaStreamCreate(self):
        return self._create(self._streams, [])

    def cudaStreamSynchronize(self, stream):
        queue = self._streams[stream.address]
        while queue:
            work, milliseconds = queue.pop(0)
            work()
            self.clock_ms += milliseconds
        return (OK,)

    def cudaStreamDestroy(self, stream):
        return self._release(self._streams, stream.address)

    def cudaEventCreate(self):
        return self._create(self._events, None)

    def cudaEventRecord(self, event, stream):
        self._events[event.address] = None
        self.enqueue(stream.address, lambda: self._events.update({event.address: self.clock_ms}), 0)
        return (OK,)

    def cudaEventElapsedTime(self, start, end):
        times = self._events[start.address], self._events[end.address]
        self.demand(None not in times, "an event was read before it happened")
        return OK, float(times[1] - times[0])

    def cudaEventDestroy(self, event):
        return self._release(self._events, event.address)

    def _create(self, table, state):
        handle = SimpleNamespace(address=next(self._addresses))
        table[handle.address] = state
        return OK, handle

    def _release(self, table, address):
        self.demand(address in table, "freed twice")
        del table[address]
        return (OK,)
