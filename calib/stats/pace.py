"""How many samples one run of the model takes, and how many runs go on at once.

Small runs side by side, each on one core, beat large ones on all cores: their tensors are still in
the cache when they are measured, and no core waits while another is in Python.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calib.cpus import usable_cpus
from calib.data import Batch, Recording
from calib.data.batch import batch_dimension
from calib.data.rebatch import first_samples, fit_batch, rebatch
from calib.errors import ModelError
from calib.signature import TensorSpec
from calib.stats.runs import Run

MOST_THREADS = 8  # More would only wait for Python's lock.
_CACHED_BYTES = 2**25
_TOLERANCE = 1e-2


class Pace(NamedTuple):
    samples: int | None = None  # The most in one run, or `None` if batches cannot be split.
    lanes: int = 1  # How many runs go on at once.


def most_lanes(specs: Sequence[TensorSpec], recording: Recording) -> int:
    """The lanes to try for: one, unless the size of a run can be learnt from two samples."""
    rows, samples = batch_dimension(specs), _pair(specs, recording).samples
    is_small = max(samples, rows if isinstance(rows, int) else 0) <= 2
    return min(usable_cpus(), MOST_THREADS, recording.num_samples) if is_small else 1


def find_pace(
    run: Run,
    specs: Sequence[TensorSpec],
    recording: Recording,
    most_bytes: int,
    lanes: int = 1,
    least_bytes: int = 0,
) -> Pace:
    """The pace, of up to `lanes`, at which the tensors of all runs together fit in `most_bytes`.

    Within that, a batch is not split into runs that make less than `least_bytes` of tensors.
    """
    pair = _pair(specs, recording)
    may_split = isinstance(batch_dimension(specs), str) and pair.samples > 1
    if not may_split and lanes == 1:
        return Pace()
    whole = next(fit_batch(pair, specs))
    singles = [*rebatch([pair], 1, specs)][-min(lanes, 2) :] if may_split else []
    try:
        together, *alone = (run(x.inputs) for x in (whole, *singles))
    except ModelError:  # Some models fail on other sizes though they declare a dynamic batch.
        return Pace()
    size = max(sum(x.nbytes for x in together.values()), 1)
    per_sample = max(size // whole.samples, 1)
    # Later batches may hold more samples, or longer ones.
    largest = sum(math.prod(x.max) for x in recording.shapes.values())
    per_batch = size * max(largest // max(sum(x.size for x in whole.inputs), 1), 1)
    if len(alone) == 2 and all(
        _joins(x, *(y[name] for y in alone)) for name, x in together.items()
    ):
        wanted = min(max(least_bytes, _CACHED_BYTES), most_bytes // lanes)
        samples = max(wanted // per_sample, 1)
        per_run = per_batch * samples // max(next(iter(recording)).samples, samples)
        return Pace(samples, min(max(most_bytes // per_run, 1), lanes))
    can_split = alone and all(_ends_with(together[name], x) for name, x in alone[-1].items())
    return Pace(
        max(most_bytes // per_sample, 1) if can_split else None,
        min(max(most_bytes // per_batch, 1), lanes, recording.num_batches),
    )


def _pair(specs: Sequence[TensorSpec], recording: Recording) -> Batch:
    return next(first_samples(recording, 2, specs))


def _joins(whole: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether a tensor of two samples is that of each alone, side by side or all three the same."""
    if not whole.ndim == first.ndim == second.ndim:
        return False
    axes = np.flatnonzero(np.not_equal(whole.shape, first.shape))
    if len(axes) != 1:
        return _is_close(whole, first) and _is_close(whole, second)
    return all(map(_is_close, np.split(whole, [first.shape[axes[0]]], axes[0]), (first, second)))


def _ends_with(whole: np.ndarray, part: np.ndarray) -> bool:
    """Whether `part` matches the last rows of `whole`. True if they cannot be compared that way.

    A dynamic first axis may be time, and then they differ. This is all that is asked of a batch
    that has to be split to fit in memory.
    """
    whole, part = np.atleast_1d(whole, part)
    if whole.shape[1:] != part.shape[1:] or not 0 < len(part) <= len(whole):
        return True
    return np.allclose(whole[-len(part) :], part, _TOLERANCE, _TOLERANCE, equal_nan=True)


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether they are equal but for rounding, which may differ with the size of the batch."""
    if first.shape != second.shape:
        return False
    if np.array_equal(first, second):
        return True
    scale = min(np.abs(first).max(initial=0, where=np.isfinite(first)), 1)
    return np.allclose(first, second, _TOLERANCE, _TOLERANCE * scale, equal_nan=True)
