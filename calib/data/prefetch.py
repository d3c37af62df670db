"""Work ahead of a consumer, on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def prefetched(
    work: Callable[[Task], Result], tasks: Iterable[Task], *, workers: int, ahead: int
) -> Generator[Result, None, None]:
    """`map`, in order, with at most `ahead` tasks begun and not yet consumed."""
    tasks = iter(tasks)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="calib-prefetch")
    try:
        pending = deque(pool.submit(work, task) for task in islice(tasks, ahead))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(work, task) for task in islice(tasks, 1))
            yield result
    finally:
        # Not waiting, because the collector may close an abandoned pass on a worker's own thread.
        pool.shutdown(wait=False, cancel_futures=True)
