"""Starting threads on a build of TVM whose runtime will not.

A kernel hands each parallel loop to `TVMBackendParallelLaunch`. One vendor's build asks OpenMP for
exactly one thread there, whatever is configured. A library made by such a build gets a launcher of
its own, which asks for the configured number. Under a runtime without OpenMP, it steps aside.
"""

import ctypes
import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule

from calib.backends.relay.threads import has_openmp

_LAUNCH = "ptr @__TVMBackendParallelLaunch,"  # Where a kernel reads the runtime's function.
_LAUNCHER = """
%calib.job = type { ptr, ptr, i32 }  ; The loop, its data, and its status.
%calib.team = type { ptr, i32 }  ; TVMParallelGroupEnv: a barrier, which is unused, and the size.

@calib.launcher = internal constant ptr @calib.launch

declare extern_weak i32 @_ZN3tvm7runtime9threading14MaxConcurrencyEv()
declare extern_weak void @GOMP_parallel(ptr, ptr, i32, i32)
declare extern_weak i32 @omp_get_num_threads()
declare extern_weak i32 @omp_get_thread_num()

define internal i32 @calib.launch(ptr %loop, ptr %data, i32 %tasks) {
  %job = alloca %calib.job
  %has_openmp = icmp ne ptr @GOMP_parallel, null
  %has_count = icmp ne ptr @_ZN3tvm7runtime9threading14MaxConcurrencyEv, null
  %has_both = and i1 %has_openmp, %has_count
  br i1 %has_both, label %ours, label %theirs
ours:
  %threads = call i32 @_ZN3tvm7runtime9threading14MaxConcurrencyEv()
  %with_loop = insertvalue %calib.job zeroinitializer, ptr %loop, 0
  %with_data = insertvalue %calib.job %with_loop, ptr %data, 1
  store %calib.job %with_data, ptr %job
  call void @GOMP_parallel(ptr @calib.work, ptr %job, i32 %threads, i32 0)
  %done = load %calib.job, ptr %job
  %status = extractvalue %calib.job %done, 2
  ret i32 %status
theirs:
  %launch = load ptr, ptr @__TVMBackendParallelLaunch
  %result = call i32 %launch(ptr %loop, ptr %data, i32 %tasks)
  ret i32 %result
}

define internal void @calib.work(ptr %job) {
  %team = alloca %calib.team
  %size = call i32 @omp_get_num_threads()
  %with_size = insertvalue %calib.team zeroinitializer, i32 %size, 1
  store %calib.team %with_size, ptr %team
  %loop = load ptr, ptr %job
  %data_at = getelementptr %calib.job, ptr %job, i32 0, i32 1
  %data = load ptr, ptr %data_at
  %number = call i32 @omp_get_thread_num()
  %status = call i32 %loop(i32 %number, ptr %team, ptr %data)
  %status_at = getelementptr %calib.job, ptr %job, i32 0, i32 2
  atomicrmw or ptr %status_at, i32 %status monotonic
  ret void
}
"""


@functools.cache
def runtime_ignores_threads() -> bool:
    """Whether a parallel loop gets one thread when two are configured."""
    if not has_openmp() or tvm.target.codegen.llvm_version_major() < 15:  # It has no `ptr`.
        return False
    tasks: list[int] = []
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)

    @signature
    def task(number: int, team: int, data: int) -> int:
        tasks.append(number)
        return 0

    def launch() -> None:
        tvm.get_global_func("runtime.config_threadpool")(1, 2, ["0", "1"])
        tvm._ffi.base._LIB.TVMBackendParallelLaunch(task, None, 0)

    with ThreadPoolExecutor(1) as thread:  # The setting belongs to the thread that makes it.
        thread.submit(launch).result()
    return len(tasks) == 1


def with_launcher(library: Any) -> Any:
    """What `relay.build` gave, with every parallel loop started by our launcher."""
    kernels = library.get_lib()
    if kernels.imported_modules or _LAUNCH not in (source := kernels.get_source("ll")):
        return library
    with tempfile.TemporaryDirectory(prefix="calib-") as folder:
        path = Path(folder, "kernels.ll")
        path.write_text(
            source.replace(_LAUNCH, "ptr @calib.launcher,") + _LAUNCHER, encoding="utf-8"
        )
        kernels = tvm.runtime.load_module(str(path))
    return GraphExecutorFactoryModule(
        library.ir_mod,
        library.target,
        library.executor,
        library.get_graph_json(),
        kernels,
        library.libmod_name,
        library.get_params(),
        library.function_metadata,
    )
