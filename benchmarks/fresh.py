"""The time and memory of a job, in a process that has done nothing else."""

import contextlib
import io
import os
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

_MEMORY_SHARE = 0.8  # A job that wants more of the machine's memory fails, and only it.


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # The peak of the whole process.


def cost(job: Callable[[], None]) -> Cost:
    # A spawned process would start with this one's peak.
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        return process.submit(_cost_here, job).result()


def import_ahead(modules: Sequence[str]) -> None:
    """Import these once for all jobs, outside their seconds. Call it before the first job."""
    get_context("forkserver").set_forkserver_preload(list(modules))


def _cost_here(job: Callable[[], None]) -> Cost:
    memory = int(_MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if allowed == resource.RLIM_INFINITY or allowed > memory:
        resource.setrlimit(resource.RLIMIT_DATA, (memory, ceiling))
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        job()
    seconds = time.perf_counter() - start
    return Cost(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9)
