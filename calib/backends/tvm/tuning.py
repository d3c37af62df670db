"""Choosing each convolution's kernel by timing it in place.

A kernel's speed depends on its inputs, and on what its neighbours leave in the caches. So whole
builds are timed, each of which tries another variant for every layer at once.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from calib import progress
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.machine import Machine
from calib.backends.tvm.profile.measure import Stopwatch, stopwatch

_TRIALS = 3  # Each compiles the model once.
_LEAST_GAIN = 1.03  # Less is within the noise.
_SURE = 25  # A winner may lose only this percentage of the rounds.


class Tuner:
    """Searches from the `current` build. `build` makes one for a CPU with other choices."""

    def __init__(
        self,
        current: Machine,
        build: Callable[[Cpu], Machine],
        inputs: Sequence[np.ndarray],
        cpu: Cpu,
        threads: int,
        runs: int,
    ) -> None:
        self._current, self._build, self._inputs = current, build, inputs
        self._cpu, self._threads, self._runs = cpu, threads, runs

    def search(self) -> tuple[Cpu, Machine, float] | None:
        """Better choices, their build, and how many times as fast it is, if there are any."""
        if not (winners := self._winners()):
            return None
        cpu = self._choosing(winners)
        machine = self._build(cpu)
        gain = self._gain(machine)
        return (cpu, machine, gain) if gain > 1 else None

    def _choosing(self, choices: Mapping[str, str]) -> Cpu:
        return replace(self._cpu, choices={**self._cpu.choices, **choices})

    def _winners(self) -> dict[str, str]:
        with ExitStack() as stack:

            def watch(machine: Machine) -> Stopwatch:
                watching = stopwatch(machine, self._inputs, self._cpu, self._threads)
                return stack.enter_context(watching)

            watches = [watch(self._current)]
            trials = list(_trials(watches[0]))
            if not trials:
                return {}
            with progress.task("Tuning", total=len(trials)) as task:
                for trial in trials:
                    watches.append(watch(self._build(self._choosing(trial))))
                    task.advance()
            rounds = [list(map(_milliseconds_by_form, watches)) for _ in range(self._runs)]
        gains: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for at, trial in enumerate(trials, start=1):
            for form, name in trial.items():
                gains[form][name] = np.array([each[0][form] / each[at][form] for each in rounds])
        return {form: best for form, each in gains.items() if (best := clear_winner(each))}

    def _gain(self, machine: Machine) -> float:
        """Over whole runs, since a kernel may win at its neighbours' cost."""

        def seconds(each: Machine) -> float:
            each(self._inputs)  # It brings this build's weights into the caches.
            start = time.perf_counter()
            each(self._inputs)
            return time.perf_counter() - start

        gains = [seconds(self._current) / seconds(machine) for _ in range(self._runs)]
        return float(np.median(gains))


def clear_winner(gains: Mapping[str, np.ndarray]) -> str | None:
    """The fastest of the variants that clearly gain, given each one's speed-up in every round."""
    medians = {name: np.median(x) for name, x in gains.items() if np.percentile(x, _SURE) > 1}
    best = max(medians, key=medians.__getitem__, default=None)
    return best if best and medians[best] >= _LEAST_GAIN else None


def _trials(watch: Stopwatch) -> Iterator[dict[str, str]]:
    others = dict(step.choice for step in watch.steps if step.choice)
    for at in range(_TRIALS):
        if trial := {form: names[at] for form, names in others.items() if at < len(names)}:
            yield trial


def _milliseconds_by_form(watch: Stopwatch) -> Mapping[str, float]:
    watch.time()  # It brings this build's weights into the caches.
    totals: dict[str, float] = defaultdict(float)
    for step, milliseconds in zip(watch.steps, watch.time(), strict=True):
        if step.choice:
            totals[step.choice.form] += max(milliseconds, 1e-6)  # Some clocks are coarse.
    return totals
