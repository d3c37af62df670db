"""TensorRT's build phases as tasks of calib's progress display."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from calib import progress
from calib.backends.tensorrt.callbacks import Callbacks


class _Phase(NamedTuple):
    name: str
    task: progress.Task
    lifetime: ExitStack


class _Phases:
    """The open phases. Any of the builder's threads may report on them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: list[_Phase] = []

    def start(self, name: str, steps: int) -> None:
        with self._lock:
            lifetime = ExitStack()
            task = lifetime.enter_context(progress.task(name, steps))
            self._open.append(_Phase(name, task, lifetime))

    def reach(self, name: str, step: int) -> None:
        with self._lock:
            # Steps may be skipped, repeated or overtaken.
            if (phase := self._innermost(name)) and step >= phase.task.done:
                phase.task.advance(step + 1 - phase.task.done)

    def finish(self, name: str) -> None:
        with self._lock:
            if phase := self._innermost(name):
                self._open.remove(phase)
                phase.lifetime.close()

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.pop().lifetime.close()

    def _innermost(self, name: str) -> _Phase | None:
        return next((phase for phase in reversed(self._open) if phase.name == name), None)


@contextmanager
def monitoring(trt: Any, callbacks: Callbacks) -> Iterator[Any]:
    """An `IProgressMonitor` that cancels the build once any of `callbacks` has failed."""

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            callbacks.call(phases.start, name, steps)

        def step_complete(self, name: str, step: int) -> bool:
            callbacks.call(phases.reach, name, step)
            return not callbacks.failed

        def phase_finish(self, name: str) -> None:
            callbacks.call(phases.finish, name)

    with closing(_Phases()) as phases:
        yield Monitor()
