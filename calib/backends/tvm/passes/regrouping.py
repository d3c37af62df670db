"""Reshapes that keep a tensor's layout, so that a channel shuffle stays channels-last."""

import math

from calib.backends.tvm.passes.tensors import Order, Tensor, row_major
from calib.backends.tvm.sizes import Sizes, usual


def reshaped(x: Tensor, shape: Sizes) -> Tensor:
    """The tensor with another shape. Axes that are merged are first brought together in memory."""
    runs = None if x.order == row_major(x.rank) else _matching_runs(x.shape, shape)
    if runs is None:
        return Tensor.stored(x.builder, x.store(row_major(x.rank), shape))
    runs.sort(key=lambda run: max(x.order.index(axis) for axis in run[0]))
    before, after = ([axis for run in runs for axis in run[side]] for side in (0, 1))
    order = _with_unit_axes(after, len(shape))
    data = x.store(_with_unit_axes(before, x.rank), [shape[axis] for axis in order])
    return Tensor.stored(x.builder, data, order)


def _matching_runs(old: Sizes, new: Sizes) -> list[tuple[list[int], list[int]]] | None:
    """The shortest runs of old axes and of new ones that hold the same elements."""
    waiting = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    runs = []
    while all(waiting):
        run = ([waiting[0].pop(0)], [waiting[1].pop(0)])
        while (a := math.prod(old[i] for i in run[0])) != (b := math.prod(new[i] for i in run[1])):
            shorter = int(usual(a) > usual(b))
            if not waiting[shorter]:
                return None
            run[shorter].append(waiting[shorter].pop(0))
        runs.append(run)
    return None if any(waiting) else runs


def _with_unit_axes(axes: list[int], rank: int) -> Order:
    """The order with the axes of length 1 put in, each after the axis that it follows anyway."""
    order = list(axes)
    for axis in (axis for axis in range(rank) if axis not in axes):
        order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(order)
