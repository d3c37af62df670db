"""Progress of long work: silent unless `shown`, and only ever on standard error."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from calib.text import printable

if TYPE_CHECKING:
    from rich.progress import TaskID

__all__ = ["shown"]

SECONDS_BETWEEN_LINES = 10.0

_lock = threading.RLock()


@dataclass(eq=False)
class Task:
    """One piece of work, `done` steps of `total` along. The total may be unknown."""

    description: str
    total: int | None
    _display: "_Display"
    done: int = 0

    def advance(self, n: int = 1) -> None:
        with _lock:
            self.done += n
            self._display.update(self)

    @property
    def count(self) -> str:
        if self.total is not None:
            return f"{self.done}/{self.total}"
        return str(self.done) if self.done else ""


class _Display:
    """Shows nothing. Its subclasses' methods are called under the lock."""

    def open(self, task: Task) -> None: ...

    def update(self, task: Task) -> None: ...

    def close(self, task: Task) -> None: ...


class _Lines(_Display):
    """For logs: a line when outermost work starts, then a sign of life now and then."""

    def __init__(self) -> None:
        self._open_tasks: list[Task] = []
        self._last_line = monotonic()

    def open(self, task: Task) -> None:
        self._open_tasks.append(task)
        if len(self._open_tasks) == 1:
            self._write(task)
        else:
            self.update(task)

    def update(self, task: Task) -> None:
        if monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._write(task)

    def close(self, task: Task) -> None:
        self._open_tasks.remove(task)

    def _write(self, task: Task) -> None:
        outermost_first = dict.fromkeys([*self._open_tasks[:1], task])
        parts = (x.description + (f": {x.count}" if x.done else "") for x in outermost_first)
        print("; ".join(parts), file=sys.stderr, flush=True)
        self._last_line = monotonic()


class _Bars(_Display):
    """For terminals: a bar for each open task, gone again before any result is printed."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        self._bars: dict[Task, TaskID] = {}
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[count]}"),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,  # Drawing competes with what `compare` times.
        )

    def open(self, task: Task) -> None:
        self._progress.start()
        indented = "  " * len(self._bars) + task.description
        self._bars[task] = self._progress.add_task(indented, total=task.total, count=task.count)

    def update(self, task: Task) -> None:
        if task in self._bars:  # Another thread may report after the task has closed.
            self._progress.update(self._bars[task], completed=task.done, count=task.count)

    def close(self, task: Task) -> None:
        self._progress.remove_task(self._bars.pop(task))
        if not self._bars:
            self._progress.stop()


_display = _Display()


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Task]:
    """Report on the work in this block. Tasks nest, and may close in any order on any thread."""
    with _lock:
        display = _display
        opened = Task(printable(description), total, display)
        display.open(opened)
    try:
        yield opened
    finally:
        with _lock:
            display.close(opened)


@contextmanager
def shown() -> Iterator[None]:
    """Show the tasks that start in this block: bars on a terminal, plain lines elsewhere."""
    global _display
    can_draw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    previous, _display = _display, _Bars() if can_draw else _Lines()
    try:
        yield
    finally:
        _display = previous
