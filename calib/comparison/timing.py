"""Timing several models in alternating rounds, so that a busy moment hits all of them alike."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from calib import progress
from calib.backends.process import ChildRunner
from calib.backends.process.idle import wait_until_idle
from calib.errors import BackendError, CalibWarning
from calib.interface.base import Runner

WARMUP = 3
ITERATIONS = 20
REPETITIONS = 5


@dataclass
class Timing:
    """The seconds of each timed run, round by round, or the error that ended the timing."""

    rounds: list[list[float]] = field(default_factory=list)
    error: BackendError | None = None

    @property
    def median_ms(self) -> float:
        return self._percentile_ms(50)

    @property
    def p95_ms(self) -> float:
        return self._percentile_ms(95)

    def _percentile_ms(self, percent: float) -> float:
        if self.error is not None:
            raise self.error
        return 1000 * float(np.percentile(self.rounds, percent))


def time_side_by_side(
    runners: Mapping[str, Runner],
    inputs: Sequence[np.ndarray],
    *,
    warmup: int = WARMUP,
    iterations: int = ITERATIONS,
    repetitions: int = REPETITIONS,
) -> dict[str, Timing]:
    """Give every runner `repetitions` turns of `warmup` untimed and `iterations` timed runs.

    A turn starts only once the thread pool of the one before sleeps. A runner that fails leaves
    the rounds with its error, and the others go on.
    """
    timings = {name: Timing() for name in runners}
    restless: set[str] = set()

    def take_turn(name: str, runs: int) -> None:
        runner, timing = runners[name], timings[name]
        if timing.error is not None:
            return
        try:
            if runs:
                timing.rounds.append(runner.time(inputs, runs)[warmup:])
            if name not in restless and not _wait_until_idle(runner):
                restless.add(name)
                message = f"{name} keeps the CPU busy between runs, which slows the others"
                warnings.warn(message, CalibWarning, stacklevel=3)
        except BackendError as error:
            timing.error = error

    names = list(runners)
    for name in names:
        take_turn(name, runs=0)  # Pools may still spin from whatever they ran last.
    with progress.task("Timing", total=repetitions * len(names)) as task:
        for _ in range(repetitions):
            for name in names:
                take_turn(name, runs=warmup + iterations)
                task.advance()
            names = names[1:] + names[:1]  # Nobody always goes first.
    return timings


def _wait_until_idle(runner: Runner) -> bool:
    return runner.wait_until_idle() if isinstance(runner, ChildRunner) else wait_until_idle()
