"""How many threads run Relay's kernels, whether TVM was built with its own pool or with OpenMP."""

import functools

import tvm

from calib.backends import tvm_threads
from calib.cpus import allowed_cpus, physical_cores

_ANY_CORE = 1  # An affinity mode in which OpenMP pins nothing.


def use_threads(threads: int | None) -> None:
    """Run this thread's next kernels on `threads` threads; by default, one per physical core."""
    if not has_openmp():
        tvm_threads.use_threads(threads)
        return
    # Such a build ignores the count, and takes the length of the list of CPUs for it.
    count = min(threads or physical_cores(), len(allowed_cpus()))
    configure = tvm.get_global_func("runtime.config_threadpool")
    configure(_ANY_CORE, count, [str(cpu) for cpu in range(count)])


@functools.cache
def has_openmp() -> bool:
    return tvm.support.libinfo().get("USE_OPENMP", "").lower() in ("gnu", "intel", "on")
