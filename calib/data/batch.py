"""A batch, and which of its inputs hold one row per sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.signature import TensorSpec


@dataclass(frozen=True)
class Batch:
    """Inputs in the model's order. `samples` counts the real rows, without any padding."""

    inputs: list[np.ndarray]
    labels: np.ndarray | None
    samples: int


def leading_input(ranks: Sequence[int]) -> int | None:
    """The position of the input whose axis 0 defines the batch; `None` if all are scalars.

    A vector leads only where nothing has more axes, since it is often a setting such as a size.
    """
    if not any(ranks):
        return None
    return max(range(len(ranks)), key=lambda position: min(ranks[position], 2))


def count_samples(inputs: Sequence[np.ndarray]) -> int:
    """How many samples these inputs hold."""
    leader = leading_input([array.ndim for array in inputs])
    return 1 if leader is None else len(inputs[leader])


def batch_dimension(specs: Sequence[TensorSpec]) -> int | str | None:
    """The model's fixed batch size, or its symbol if it is free, or `None` if it has none."""
    shapes = [("?", "?") if spec.shape is None else spec.shape for spec in specs]
    leader = leading_input([len(shape) for shape in shapes])
    return None if leader is None else shapes[leader][0]


def may_hold_samples(specs: Sequence[TensorSpec]) -> list[bool]:
    """For each input, whether the model allows its axis 0 to be the batch."""
    batch = batch_dimension(specs)
    return [
        spec.shape is None
        or (len(spec.shape) > 0 and (isinstance(spec.shape[0], str) or spec.shape[0] == batch))
        for spec in specs
    ]


def holds_samples(batch: Batch, specs: Sequence[TensorSpec] | None) -> list[bool]:
    """For each input, whether it has one row per sample. The others belong to the whole batch."""
    allowed = [True] * len(batch.inputs) if specs is None else may_hold_samples(specs)
    return [
        may and array.shape[:1] == (batch.samples,)
        for may, array in zip(allowed, batch.inputs, strict=True)
    ]
