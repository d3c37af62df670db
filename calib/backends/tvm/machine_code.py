"""Compiling a module's PrimFuncs on all cores, starting while its passes still run.

LLVM works on one thread, and takes most of a build. TVM releases the GIL for it, so each function
is compiled as a module of its own, on a pool of threads. The VM finds them all by name.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, TypeVar

import tvm
from tvm import relax, tirx
from tvm_ffi import structural_equal

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.entry import SHAPE_CHECK
from calib.backends.tvm.passes.groups import watching_kernels
from calib.backends.tvm.tir_pipeline import CALLED_BY_US, TIR_PIPELINE
from calib.cpus import usable_cpus

Code = TypeVar("Code")

_MOST_THREADS = 8  # The passes cannot keep more of them busy.


class Compilers(Generic[Code]):
    """Threads that compile functions, and pass each LLVM module and its name to `finish`."""

    def __init__(self, cpu: Cpu, finish: Callable[[tvm.runtime.Module, str], Code]) -> None:
        self.cpu, self._finish = cpu, finish
        self._pool = ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS), "calib-compiler")
        self._started: dict[str, tuple[tirx.PrimFunc, Future[Code]]] = {}
        self._needed: list[Future[Code]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """In this block, a kernel is compiled as soon as it is written. No thread outlives it."""
        try:
            with watching_kernels(self._start):
                yield
        finally:
            self._pool.shutdown(cancel_futures=True)

    def take_functions(self, module: tvm.IRModule) -> tvm.IRModule:
        """Compile a lowered module's PrimFuncs here, and leave it only their names."""
        module = module.clone()
        for name, function in module.functions_items():
            # TVM needs one function to make the library that the VM is stored with.
            if isinstance(function, tirx.PrimFunc) and name.name_hint != SHAPE_CHECK:
                self._needed.append(self._start(name.name_hint, function))
                module[name] = relax.ExternFunc(name.name_hint)
        return module

    def results(self) -> list[Code]:
        """Wait for the code of the functions that were taken."""
        return [future.result() for future in self._needed]

    def _start(self, name: str, function: tirx.PrimFunc) -> Future[Code]:
        if name in self._started:
            earlier, future = self._started[name]
            if earlier.body.same_as(function.body) or _are_alike(earlier, function):
                return future
            future.result()  # A pass changed the function. Its new code must be the last written.
        future = self._pool.submit(self._compile, name, function)
        self._started[name] = function, future
        return future

    def _compile(self, name: str, function: tirx.PrimFunc) -> Code:
        function = function.with_attr({"global_symbol": name, CALLED_BY_US: True})
        built = tirx.build(tvm.IRModule({name: function}), self.cpu.target, TIR_PIPELINE)
        return self._finish(built, name)


def _are_alike(one: tirx.PrimFunc, other: tirx.PrimFunc) -> bool:
    """Whether the functions differ at most in their attributes."""
    return bool(structural_equal(*(tirx.PrimFunc(f.params, f.body) for f in (one, other))))
