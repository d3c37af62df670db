"""Calibrators and metrics that workers can import."""

import os
import signal
import time
from pathlib import Path

import calib

SAME_ANYWHERE = ("calibrator", "samples", "seed", "status", "ranges_digest", "accuracy", "sqnr_db")


def essence(results):
    return [[record[name] for name in SAME_ANYWHERE] for record in results]


class Broken(calib.Calibrator):
    def range(self, statistics):
        raise ZeroDivisionError("no range today")


class Fatal(calib.MinMax):
    """Kills the first process that uses it, unless the marker exists."""

    def __init__(self, marker):
        self.marker = str(marker)

    def range(self, statistics):
        if not Path(self.marker).exists():
            Path(self.marker).write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return super().range(statistics)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
