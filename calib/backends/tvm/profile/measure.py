"""Timing a model's kernels, and the machine's peaks beside them."""

import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.machine import Machine
from calib.backends.tvm.profile import peaks
from calib.backends.tvm.profile.clock import timed_events
from calib.backends.tvm.profile.table import KernelTime, Profile, Roofline
from calib.backends.tvm.profile.trace import Step, trace


class Stopwatch(NamedTuple):
    steps: list[Step]
    time: Callable[[], np.ndarray]  # It runs the model, and gives each step's milliseconds.


@contextmanager
def stopwatch(
    machine: Machine, inputs: Sequence[np.ndarray], cpu: Cpu, threads: int
) -> Iterator[Stopwatch]:
    watched = Machine(machine.executable, threads)  # Instrumenting a VM slows it for good.
    run = partial(watched, inputs)
    steps, events = trace(watched.vm, run)
    starts = np.array([step.event - 1 for step in steps], int)
    with timed_events(watched.vm, run, events, cpu) as timed:
        yield Stopwatch(steps, lambda: np.diff(timed())[starts])


def profile_kernels(
    machine: Machine, inputs: Sequence[np.ndarray], runs: int, cpu: Cpu, threads: int
) -> Profile:
    taken, whole = [], []
    with stopwatch(machine, inputs, cpu, threads) as (steps, time):
        limits = Limits(steps)
        limits.measure(cpu, threads)
        for _ in range(runs):
            taken.append(time())
            whole.append(1e3 * timeit.timeit(partial(machine, inputs), number=1))
    limits.measure(cpu, threads)  # Again, in case the machine was busy or not yet at full speed.
    medians = np.median(taken, axis=0)
    kernels = [
        KernelTime(step.name, float(milliseconds), limits.roofline(step))
        for step, milliseconds in zip(steps, medians, strict=True)
    ]
    return Profile(kernels, between_ms=max(float(np.median(whole) - medians.sum()), 0))


class Limits:
    """The peaks that some steps need, each the highest yet measured."""

    def __init__(self, steps: Sequence[Step]) -> None:
        # Between two uses of a weight, all the others pass through the caches.
        weights = {address: size for step in steps for address, size in step.weights.items()}
        self._all_weights = peaks.working_set(sum(weights.values()))
        sizes = [self._all_weights, *(peaks.working_set(step.bytes) for step in steps)]
        self.bandwidths = dict.fromkeys(sorted(sizes), 0.0)
        self.rates = {product: 0.0 for step in steps for product in step.multiply_adds}

    def measure(self, cpu: Cpu, threads: int) -> None:
        for product, best in self.rates.items():
            self.rates[product] = max(best, peaks.multiply_adds_per_second(product, cpu, threads))
        for size, best in self.bandwidths.items():
            self.bandwidths[size] = max(best, peaks.bytes_per_second(size, cpu, threads))

    def roofline(self, step: Step) -> Roofline:
        work = step.multiply_adds
        compute = sum(count / self.rates[product] for product, count in work.items())
        memory = max(
            step.bytes / self.bandwidths[peaks.working_set(step.bytes)],
            sum(step.weights.values()) / self.bandwidths[self._all_weights],
        )
        return Roofline(sum(work.values()), step.bytes, "+".join(work), 1e3 * compute, 1e3 * memory)
