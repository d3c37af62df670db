"""The time and memory of a job, in a process that has done nothing else."""

import contextlib
import io
import os
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

_MEMORY_SHARE = 0.8  # A job that wants more of the machine's memory fails, and only it.


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # The peak of the whole process.


def cost(job: Callable[[], None]) -> Cost:
    """From a new Python, so that the memory is the job's alone."""
    return _cost_in("spawn", job)


def seconds(job: Callable[[], None]) -> float:
    """From a copy of a process that has only imported what `import_ahead` named."""
    return _cost_in("forkserver", job).seconds


def import_ahead(modules: Sequence[str]) -> None:
    """Import these once for all jobs, outside their seconds. Call it before the first job."""
    get_context("forkserver").set_forkserver_preload(list(modules))


def _cost_in(start_method: str, job: Callable[[], None]) -> Cost:
    with ProcessPoolExecutor(1, get_context(start_method)) as process:
        return process.submit(_cost_here, job).result()


def _cost_here(job: Callable[[], None]) -> Cost:
    memory = int(_MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if allowed == resource.RLIM_INFINITY or allowed > memory:
        resource.setrlimit(resource.RLIMIT_DATA, (memory, ceiling))
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        job()
    return Cost(time.perf_counter() - start, _peak_gigabytes())


def _peak_gigabytes() -> float:
    """Not from `getrusage`, by which a new process starts with its parent's peak."""
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
