"""The size of TVM's thread pool. Each calling thread has a pool, which all its runners share."""

import functools
import os
import threading
from pathlib import Path

import tvm

_SHARE_THE_GIVEN_CPUS = -3  # The one affinity mode in which a pool may use every CPU.

_pool = threading.local()


def use_threads(threads: int | None) -> None:
    """Run this thread's next kernels on `threads` threads; by default, one per physical core."""
    threads = threads or _physical_cores()
    if getattr(_pool, "threads", None) != threads:
        cpus = [str(cpu) for cpu in _allowed_cpus()]
        configure = tvm.get_global_func("runtime.config_threadpool")
        configure(_SHARE_THE_GIVEN_CPUS, min(threads, len(cpus)), cpus)
        _pool.threads = threads


def _allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


@functools.cache
def _physical_cores() -> int:
    def core(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(cpu)

    return len(set(map(core, _allowed_cpus())))
