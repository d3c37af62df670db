"""Getting exceptions out of TensorRT's callbacks, whose bindings print and drop them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


class Callbacks:
    """Keeps the first exception of the callbacks of one build, until it can be raised."""

    def __init__(self) -> None:
        self._errors: list[BaseException] = []

    @property
    def failed(self) -> bool:
        return bool(self._errors)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """The function's result, or `None` if it or any before it has failed."""
        if not self.failed:
            try:
                return function(*arguments)
            except BaseException as error:
                self._errors.append(error)
        return None

    def check(self) -> None:
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Hold back Ctrl-C in this block, and raise what has been kept at its end.

        Python would raise Ctrl-C on entering the next callback, before any `try` can catch it.
        """
        previous = signal.getsignal(signal.SIGINT)
        can_hold = callable(previous) and threading.current_thread() is threading.main_thread()

        def hold(number: int, frame: Any) -> None:
            assert callable(previous)
            if self.failed:  # A second Ctrl-C gets out of a callback that hangs.
                previous(number, frame)
            self.call(previous, number, frame)

        if can_hold:
            signal.signal(signal.SIGINT, hold)
        try:
            yield
        finally:
            if can_hold:
                signal.signal(signal.SIGINT, previous)
            self.check()
