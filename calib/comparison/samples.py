"""The evaluation data as every row sees it: batched at the size that is timed."""

from __future__ import annotations

import copy
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from calib.calibration import Calibration
from calib.calibration.defaults import refuse_feeding_defaults
from calib.calibration.native import NativeModel
from calib.data import Batch, Recording, record
from calib.data.batch import batch_dimension, can_regroup
from calib.data.rebatch import fit_batch, rebatch
from calib.errors import CalibWarning, OptionError
from calib.graph import Model
from calib.huggingface.names import PAST
from calib.huggingface.steps import is_decoder
from calib.signature import Shape, TensorSpec, range_around
from calib.stats import TensorStatistics
from calib.stats.padding import Padding, find_padding

# Two draws from one source differ in their extremes, but seldom by this factor.
_UNLIKE_FACTOR = 10.0


class Samples:
    """Replays a recording in batches of one size, since a backend may compile for each shape.

    Attributes:
        batch_size: The samples in the timed batch.
        timed_inputs: A full batch of the most common shape.
        timed_shapes: Its shapes, by input name.
        free_shapes: For inputs with a free axis, the shapes to run, the timed one as the usual.
        padding: Where the model's inputs and outputs hold tokens that a mask hides.
    """

    def __init__(
        self,
        recording: Recording,
        specs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        batch_size: int | None,
        shapes: Mapping[str, Any],
        use_labels: bool = True,
        model: Model | NativeModel | None = None,
    ) -> None:
        self.padding = Padding()
        if isinstance(model, Model):
            self.padding = find_padding(model, recording, [spec.name for spec in specs])
        self.count = recording.num_samples
        self.labelled = recording.labelled and use_labels
        self.preprocess = recording.preprocess
        self._recording = recording
        self.specs = specs
        self.batch_size = _choose_batch_size(specs, batch_size, shapes)
        # Axis 0 may be the steps of a sequence that the model pools; those must stay together.
        self._regroup = batch_size is not None or recording.batched or not _pools(specs, outputs)
        if not can_regroup(first := next(iter(recording)), specs):
            if batch_size not in (None, first.samples):
                raise OptionError(
                    f"batch_size is {batch_size}, but the batches of {first.samples} cannot be"
                    " regrouped: an input also has that size on an axis other than the batch's"
                )
            self._regroup = False
        self._extremes: dict[str, tuple[float, float]] = {}

        seen: Counter[tuple[Shape, ...]] = Counter()
        for batch in self:
            seen[_shapes(batch)] += batch.samples
            self._note_extremes(batch)
        wanted = [_usual_shape(shapes.get(spec.name)) for spec in specs]
        usual = max(seen, key=lambda each: (_matches(each, wanted), seen[each]))
        typical = next(batch for batch in self if _shapes(batch) == usual)
        if not self._regroup:
            self.batch_size = typical.samples
        self.timed_inputs = self._fill(typical)
        timed = {spec.name: x.shape for spec, x in zip(specs, self.timed_inputs, strict=True)}
        self.timed_shapes = {name: list(shape) for name, shape in timed.items()}
        spans = {
            spec.name: range_around(timed[spec.name], [each[position] for each in seen])
            for position, spec in enumerate(specs)
            if timed[spec.name] != spec.shape
        }
        self.free_shapes = {name: span for name, span in spans.items() if all(span.min)}
        if is_decoder(specs):  # Its inputs' shapes depend on each other, as the calibration's do.
            self.free_shapes = {}

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self._recording)
        for batch in rebatch(batches, self.batch_size, self.specs) if self._regroup else batches:
            yield from fit_batch(
                batch if self.labelled else replace(batch, labels=None), self.specs
            )

    def in_smallest_batches(self) -> Samples:
        """The same samples, one at a time if the model allows it."""
        smallest = copy.copy(self)
        smallest.batch_size = _choose_batch_size(self.specs, None, {})
        return smallest

    def without_padding(self, batch: Batch, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """The outputs without the rows that only filled a fixed batch."""
        rows = batch_dimension(self.specs)
        return [out[: batch.samples] if out.shape[:1] == (rows,) else out for out in outputs]

    def warn_if_unlike(self, calibrated: Mapping[str, TensorStatistics]) -> None:
        """Warn of inputs on another scale than the calibration's: the preprocessing differs."""
        for name, (low, high) in self._extremes.items():
            known = None if name.startswith(PAST) else calibrated.get(name)  # A cache is no data.
            if known is not None and _unlike((low, high), (known.low, known.high)):
                warnings.warn(
                    f"the evaluation data does not look like the calibration data: input {name!r}"
                    f" spans {low:.4g} to {high:.4g} here, and {known.low:.4g} to {known.high:.4g}"
                    " there. Is the preprocessing the same?",
                    CalibWarning,
                    stacklevel=2,
                )

    def _note_extremes(self, batch: Batch) -> None:
        for spec, given in zip(self.specs, batch.inputs, strict=True):
            array = self.padding.drop_from(batch, spec.name, given)
            if array.dtype.kind == "f" and (finite := array[np.isfinite(array)]).size:
                low, high = self._extremes.get(spec.name, (math.inf, -math.inf))
                low, high = min(low, float(finite.min())), max(high, float(finite.max()))
                self._extremes[spec.name] = low, high

    def _fill(self, batch: Batch) -> list[np.ndarray]:
        copies = [Batch(batch.inputs, None, batch.samples)] * self.batch_size
        is_full = isinstance(batch_dimension(self.specs), int)
        return (batch if is_full else next(rebatch(copies, self.batch_size, self.specs))).inputs


@contextmanager
def draw_samples(
    data: Any,
    model: Model | NativeModel,
    calibration: Calibration,
    limit: int | None,
    batch_size: int | None = None,
    shapes: Mapping[str, Any] | None = None,
    use_labels: bool = True,
) -> Iterator[Samples]:
    """Draw the user's evaluation data for a calibrated model."""
    if feeds := getattr(model, "feeds", None):
        data, limit = feeds(data, limit), None
    elif isinstance(model, Model):
        data = refuse_feeding_defaults(model, data)
    with record(data, model.inputs, limit=limit) as recording:
        samples = Samples(
            recording, model.inputs, model.outputs, batch_size, shapes or {}, use_labels, model
        )
        samples.warn_if_unlike(calibration.statistics)
        yield samples


def _pools(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
    """Whether the inputs' axis 0 is free, yet no output grows with it."""
    return isinstance(batch_dimension(inputs), str) and all(
        spec.shape is not None and all(isinstance(size, int) for size in spec.shape)
        for spec in outputs
    )


def _choose_batch_size(
    specs: Sequence[TensorSpec], asked: int | None, shapes: Mapping[str, Any]
) -> int:
    size = batch_dimension(specs)
    if isinstance(size, int):
        if asked not in (None, size):
            raise OptionError(f"batch_size is {asked}, but the model's batch is fixed at {size}")
        return size
    if asked is not None:
        return int(asked)
    for spec in specs:
        usual = _usual_shape(shapes.get(spec.name))
        if usual and spec.shape and spec.shape[0] == size:
            return usual[0]
    return 1


def _usual_shape(given: Any) -> Shape | None:
    """The shape to build for, out of a user's shape or (min, opt, max)."""
    if given is None:
        return None
    dims = np.array(given, dtype=object)
    usual = dims[1] if dims.ndim == 2 and len(dims) == 3 else dims
    is_shape = usual.ndim == 1 and all(isinstance(dim, int | np.integer) for dim in usual)
    return tuple(map(int, usual)) if is_shape else None  # The export explains what is no shape.


def _shapes(batch: Batch) -> tuple[Shape, ...]:
    return tuple(array.shape for array in batch.inputs)


def _matches(shapes: Sequence[Shape], wanted: Sequence[Shape | None]) -> bool:
    return all(
        goal is None or shape[1:] == goal[1:] for shape, goal in zip(shapes, wanted, strict=True)
    )


def _unlike(seen: tuple[float, float], calibrated: tuple[float, float]) -> bool:
    small, large = sorted(max(map(abs, span)) for span in (seen, calibrated))
    # One was centred and the other was not, as with pixels before and after normalising.
    centred = [low < -0.25 * high for low, high in (seen, calibrated)]
    one_sided = [low >= 0 and high > 0 for low, high in (seen, calibrated)]
    return large > _UNLIKE_FACTOR * small or (any(centred) and any(one_sided))
