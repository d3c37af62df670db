"""A batch, and along which axis each of its inputs holds the samples."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.signature import TensorSpec

_BATCH_SYMBOL = re.compile(r"n|b|bs|.*batch.*", re.IGNORECASE)


@dataclass(frozen=True)
class Batch:
    """Inputs in the model's order. `samples` counts the real rows, without any padding.

    `labels` has a row for each sample, or an object each where they differ in shape, as boxes do.
    """

    inputs: list[np.ndarray]
    labels: np.ndarray | None
    samples: int


def count_samples(inputs: Sequence[np.ndarray], specs: Sequence[TensorSpec] | None) -> int:
    """How many samples these inputs hold."""
    shapes: list[Sequence[int | str]] = [array.shape for array in inputs]
    for position, spec in enumerate(specs or ()):
        if spec.shape is not None and len(spec.shape) == len(shapes[position]):
            shapes[position] = spec.shape
    leader = _leading_input(shapes)
    return 1 if leader is None else len(inputs[leader])


def batch_dimension(specs: Sequence[TensorSpec]) -> int | str | None:
    """The model's fixed batch size, or its symbol if it is free, or `None` if it has none."""
    shapes = [("?", "?") if spec.shape is None else spec.shape for spec in specs]
    leader = _leading_input(shapes)
    return None if leader is None else shapes[leader][0]


def is_named(size: int | str | None) -> bool:
    """Only a named symbol ties two axes together; a placeholder such as "?" does not."""
    return isinstance(size, str) and size.isidentifier()


def declared_axes(specs: Sequence[TensorSpec]) -> list[int | None]:
    """For each input, the axis that the model allows to be the batch, if there is one.

    That is axis 0, unless the batch's symbol is on another, as in a recurrent state [2, N, 8].
    """
    batch = batch_dimension(specs)

    def axis(shape: Sequence[int | str]) -> int | None:
        if batch is not None and is_named(batch) and batch in shape:
            return shape.index(batch)
        return 0 if shape and (isinstance(shape[0], str) or shape[0] == batch) else None

    return [0 if spec.shape is None else axis(spec.shape) for spec in specs]


def sample_axes(batch: Batch, specs: Sequence[TensorSpec] | None) -> list[int | None]:
    """For each input, the axis of its samples, or `None` if it belongs to the whole batch."""
    axes = [0] * len(batch.inputs) if specs is None else declared_axes(specs)
    return [
        axis if axis is not None and array.shape[axis : axis + 1] == (batch.samples,) else None
        for axis, array in zip(axes, batch.inputs, strict=True)
    ]


def holds_samples(batch: Batch, specs: Sequence[TensorSpec] | None) -> list[bool]:
    """For each input, whether it has one row per sample along axis 0."""
    return [axis == 0 for axis in sample_axes(batch, specs)]


def can_regroup(batch: Batch, specs: Sequence[TensorSpec] | None) -> bool:
    """Whether the batch may be split or joined: no other axis seems to count its samples.

    One does in an adjacency matrix [N, N], and may in a state [2, ?, 8] whose axis has no name.
    """
    if specs is None or not isinstance(symbol := batch_dimension(specs), str):
        return True
    for array, spec, sample_axis in zip(
        batch.inputs, specs, sample_axes(batch, specs), strict=True
    ):
        for axis, (declared, size) in enumerate(zip(spec.shape or (), array.shape, strict=False)):
            if axis == sample_axis or size != batch.samples or isinstance(declared, int):
                continue
            if sample_axis is None or (declared == symbol and is_named(symbol)):
                return False
    return True


def _leading_input(shapes: Sequence[Sequence[int | str]]) -> int | None:
    """The position of the input whose axis 0 defines the batch; `None` if all are scalars.

    A vector leads only where nothing has more axes, since it is often a setting such as a size.
    A state [2, N, 8] gives way to an input [N, 8].
    """
    if not any(shapes):
        return None
    first = max(range(len(shapes)), key=lambda position: min(len(shapes[position]), 2))
    own, *later = shapes[first]
    for position, shape in enumerate(shapes):
        if shape and shape[0] in later and _names_a_batch(shape[0]) and not _names_a_batch(own):
            return position
    return first


def _names_a_batch(size: int | str) -> bool:
    return _BATCH_SYMBOL.fullmatch(str(size)) is not None
