"""Waiting for thread pools, which spin for a while after their last task, to fall asleep."""

import time

_WINDOW_SECONDS = 0.025  # Longer than the tick at which a kernel counts CPU time.
_IDLE_LOAD = 0.1
_PATIENCE_SECONDS = 2.0


def wait_until_idle() -> bool:
    """Wait until no thread of this process uses the CPU. False if that did not happen in time."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_WINDOW_SECONDS)
        if time.process_time() - before < _IDLE_LOAD * _WINDOW_SECONDS:
            return True
    return False
