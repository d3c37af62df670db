"""The size of TVM's thread pool, which Relax and Relay set alike.

Each calling thread has a pool, which all its runners share.
"""

import threading

import tvm

from calib.cpus import allowed_cpus, physical_cores

_SHARE_THE_GIVEN_CPUS = -3  # The one affinity mode in which a pool may use every CPU.

_pool = threading.local()


def use_threads(threads: int | None) -> None:
    """Run this thread's next kernels on `threads` threads; by default, one per physical core."""
    threads = threads or physical_cores()
    if getattr(_pool, "threads", None) != threads:
        cpus = [str(cpu) for cpu in allowed_cpus()]
        configure = tvm.get_global_func("runtime.config_threadpool")
        configure(_SHARE_THE_GIVEN_CPUS, min(threads, len(cpus)), cpus)
        _pool.threads = threads
