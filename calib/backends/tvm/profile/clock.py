"""Timing each of the VM's calls from native code. A Python callback would add microseconds."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import tvm
from tvm import relax, tirx

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels.program import load

_COUNT, _FIRST = 0, 2  # In the log: the number of events, and the first one's `timespec`.


@contextmanager
def timed_events(
    vm: relax.VirtualMachine, run: Callable[[], object], events: int, cpu: Cpu
) -> Iterator[Callable[[], np.ndarray]]:
    """`run`, returning the milliseconds into it at which each call began or ended."""
    log = np.zeros(_FIRST + 2 * events, np.int64)

    def timed() -> np.ndarray:
        log[_COUNT] = 0
        run()
        nanoseconds = log[_FIRST:].reshape(events, 2) @ (10**9, 1)
        return (nanoseconds - nanoseconds[0]) / 1e6

    vm.set_instrument(_recorder(log, events, cpu))
    try:
        yield timed
    finally:
        vm.set_instrument(lambda *event: None)  # The recorder must not outlive its log.


def _recorder(log: np.ndarray, events: int, cpu: Cpu) -> Callable[..., None]:
    """A function that ignores its arguments, and writes the time into the log."""
    view = tirx.decl_buffer([log.size], "int64", "log")
    address = tirx.reinterpret("handle", tirx.const(log.ctypes.data, "uint64"))
    count, success = load(view, _COUNT), tirx.const(0, "int32")
    place = tirx.address_of(load(view, _FIRST + 2 * tirx.truncmod(count, events)))
    body = [
        tirx.DeclBuffer(view, data=address),
        tirx.Evaluate(tirx.call_extern("int32", "clock_gettime", time.CLOCK_MONOTONIC, place)),
        tirx.BufferStore(view, count + 1, [_COUNT]),
        tirx.Return(success),
    ]
    # In the FFI's own signature, since TVM's usual wrapper would check the arguments.
    signature = {"self": "handle", "arguments": "handle", "count": "int32", "result": "handle"}
    parameters = [tirx.Var(*each) for each in signature.items()]
    attributes = {
        "global_symbol": "__tvm_ffi_record",
        "calling_conv": tvm.ir.CallingConv.C_PACKED_FUNC,
    }
    function = tirx.PrimFunc(parameters, tirx.SeqStmt(body), success.ty).with_attr(attributes)
    return tirx.build(function, cpu.target)["record"]
