"""Handing jobs to workers, with the files that they turn out to lack."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from dataclasses import dataclass, field
from pickle import PicklingError
from typing import Any

from calib.errors import BackendError, CalibError
from calib.sweeps.cores import Cores
from calib.sweeps.jobs import Job, whereabouts
from calib.sweeps.shelf import Shelf
from calib.sweeps.workers import Workers

_DELIVERY_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Failure:
    reason: str
    whereabouts: dict[str, Any] = field(default_factory=dict)  # Empty if the worker is gone.


@dataclass(frozen=True)
class _Lacking:
    files: list[str]


@dataclass
class _Order:
    job: Job
    then: Callable[[Any], None]  # Gets the job's result, or a `Failure`.
    lacking: list[str] = field(default_factory=list)
    deliveries: int = 1  # The most to send at once, in units of `_DELIVERY_BYTES`.
    delivered: set[str] = field(default_factory=set)


class Dispatcher:
    """Runs the newest jobs first, so that started trials finish before others begin."""

    def __init__(self, shelf: Shelf, workers: Workers) -> None:
        self._shelf, self._workers = shelf, workers
        self._waiting: deque[_Order] = deque()
        self._running: dict[Future, _Order] = {}

    def order(self, jobs: Iterable[tuple[Job, Callable[[Any], None]]]) -> None:
        self._waiting.extendleft(reversed([_Order(*each) for each in jobs]))

    def finish(self) -> None:
        """Run all orders, and those that their results lead to."""
        try:
            while self._waiting or self._running:
                room = self._workers.count() - len(self._running)
                for _ in range(min(room, len(self._waiting))):
                    self._submit(self._waiting.popleft())
                for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                    self._receive(future, self._running.pop(future))
        except (BrokenExecutor, CancelledError, OSError, asyncio.TimeoutError) as error:
            cause = str(error) or type(error).__name__
            raise BackendError(f"the sweep lost its workers: {cause}") from error
        finally:
            for future in self._running:
                future.cancel()

    def _submit(self, order: _Order) -> None:
        files, size = {}, 0
        for name in order.lacking:
            if size < order.deliveries * _DELIVERY_BYTES:
                files[name] = self._shelf.read(name)
                size += len(files[name])
        order.delivered.update(files)
        try:
            future = self._workers.executor.submit(_perform, order.job, self._shelf, files)
        except (TypeError, PicklingError) as error:
            future = Future()
            future.set_exception(error)
        except Exception as error:  # Each executor raises its own type once it is shut down.
            raise BrokenExecutor(str(error)) from error
        self._running[future] = order

    def _receive(self, future: Future, order: _Order) -> None:
        try:
            result = future.result()
        except (BrokenExecutor, CancelledError):
            raise
        except Exception as error:  # It could not be sent, or every worker that took it died.
            result = Failure(_reason(error))
        if not isinstance(result, _Lacking):
            order.then(result)
            return
        order.lacking = result.files
        if order.delivered.intersection(result.files):
            # A retry may go to another worker, so send more each time until one delivery is enough.
            order.deliveries *= 2
            order.lacking = list(dict.fromkeys([*result.files, *order.job.files]))
        self._waiting.appendleft(order)


def _perform(job: Job, shelf: Shelf, files: Mapping[str, bytes]) -> Any:
    """Run a job on the worker. Errors come back as text, since not all can be pickled."""
    with Cores() as cores:
        try:
            for name, content in files.items():
                shelf.put(content, name)
            if lacking := [name for name in job.files if not shelf.has(name)]:
                return _Lacking(lacking)
            return job.run(shelf, cores)
        except Exception as error:
            return Failure(_reason(error), whereabouts())


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, CalibError) else f"{type(error).__name__}: {error}"
