"""Where jobs run: in this thread, on an executor, or on a Dask cluster."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from calib.cpus import usable_cpus
from calib.errors import BackendError, BackendUnavailableError, OptionError, how_to_install
from calib.sweeps.shelf import Shelf

_CONNECT_SECONDS = 10
_FIRST_WORKER_SECONDS = 120


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: Callable[[], int]  # How many jobs to keep under way. A cluster may grow.


class _InThisThread(Executor):
    """Runs jobs in the calling thread, so that progress shows and Ctrl-C acts at once."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        future: Future = Future()
        future.set_result(function(*arguments, **options))
        return future


@contextmanager
def open_workers(
    shelf: Shelf, executor: Executor | None, scheduler: str | None, jobs: int | None
) -> Iterator[Workers]:
    if executor is not None and scheduler is not None:
        raise OptionError("give an executor or a scheduler, not both")
    if scheduler is not None:
        with _connect(scheduler) as client:
            try:
                yield Workers(
                    client.get_executor(pure=False),
                    lambda: jobs or max(sum(client.nthreads().values()), 1),
                )
            finally:
                with suppress(Exception):  # The cluster may be why the sweep ends.
                    client.run(shelf.clear, on_error="ignore")
    elif executor is not None:
        if not isinstance(executor, Executor):
            raise OptionError(
                f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}; "
                "for Dask, give scheduler=ADDRESS"
            )
        yield Workers(executor, lambda: jobs or usable_cpus())
    elif jobs not in (None, 1):
        raise OptionError("jobs needs an executor or a scheduler; without one, trials take turns")
    else:
        yield Workers(_InThisThread(), lambda: 1)


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise BackendUnavailableError(f"a scheduler needs Dask; {how_to_install('dask')}") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{address!r} is not a scheduler's address: {error}") from error
    except (OSError, asyncio.TimeoutError) as error:
        raise BackendError(f"no Dask scheduler answers at {address}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except asyncio.TimeoutError:  # Before Python 3.11, this is not the built-in one.
            raise BackendError(f"the Dask scheduler at {address} has no workers") from None
        yield client
