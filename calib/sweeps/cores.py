"""File locks that give timed work a whole machine, however many workers and sweeps it has."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_FOLDER = "/tmp"  # Not TMPDIR if it can be helped: schedulers give each worker its own.


class Cores:
    """A share of this machine's cores, held for a `with` block. A killed process holds nothing."""

    def __enter__(self) -> "Cores":
        with ExitStack() as files:
            self._queue, self._cores = (files.enter_context(_lock(n)) for n in ("queue", "cores"))
            self._take(fcntl.LOCK_SH)
            self._files = files.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait for all other work to end or pause, and let none begin."""
        fcntl.flock(self._cores, fcntl.LOCK_UN)
        self._take(fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._cores, fcntl.LOCK_SH)

    def _take(self, mode: int) -> None:
        # Queue first, or new shared holders could starve an exclusive one for ever.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._cores, mode)
        fcntl.flock(self._queue, fcntl.LOCK_UN)


@contextmanager
def _lock(name: str) -> Iterator[int]:
    folder = _FOLDER if os.access(_FOLDER, os.W_OK) else tempfile.gettempdir()
    path = Path(folder, f"calib-{os.getuid()}-{name}.lock")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may still have the file open.
        os.close(descriptor)
