"""Parts of a tensor that a kernel can read in place, such as the queries of a joint projection."""

import math
from dataclasses import dataclass, replace

from tvm import relax

from calib.backends.tvm.expressions import known_shape, operator_of, permutation, shape_of
from calib.backends.tvm.kernels.matrices import Layout
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.folding import RESHAPES
from calib.backends.tvm.passes.strides import layout_of
from calib.backends.tvm.passes.tensors import Order
from calib.backends.tvm.sizes import Size, Sizes

Axis = tuple[int, Size]  # An axis of the source, and how far along it one step goes.


@dataclass(frozen=True)
class View:
    source: relax.Expr
    shape: Sizes
    axes: tuple[Axis, ...]
    start: Sizes  # The first element's index in the source.

    @staticmethod
    def whole(x: relax.Expr) -> "View":
        rank = len(shape_of(x))
        return View(x, shape_of(x), tuple((axis, 1) for axis in range(rank)), (0,) * rank)

    def layout(self, order: Order, rank: int, sharing: int) -> Layout:
        """Where its matrices are, if the source is stored in this order."""
        size, strides, *_ = layout_of(shape_of(self.source), order, len(order))
        pairs = zip(self.axes, self.shape, strict=True)
        own = [0 if length == 1 else strides[axis] * step for (axis, step), length in pairs]
        offset = sum(index * stride for index, stride in zip(self.start, strides, strict=True))
        return Layout(size, (*[0] * (rank - len(own)), *own), sharing, offset)


def view_of(flow: Dataflow, x: relax.Expr, dense_axis: int) -> View:
    """`x` as a part of a larger tensor, if it is one and has no gaps along this axis."""
    view = _traced(flow, x)
    is_part = math.prod(view.shape) != math.prod(shape_of(view.source))
    return view if is_part and view.axes[dense_axis][1] == 1 else View.whole(x)


def _traced(flow: Dataflow, x: relax.Expr) -> View:
    """`x` as a view of the earliest tensor that it is one of."""
    call = flow.call(x, "permute_dims", "strided_slice", "take", *RESHAPES)
    whole = View.whole(flow.resolve(x))
    if call is None or not known_shape(call.args[0]) or flow.is_constant(call.args[0]):
        return whole
    view = _traced(flow, call.args[0])
    if operator_of(call) == "permute_dims":
        axes = tuple(view.axes[axis] for axis in permutation(call))
        return replace(view, shape=shape_of(call), axes=axes)
    is_reshape = operator_of(call) in RESHAPES
    return (_split(view, shape_of(call)) if is_reshape else _cut(flow, view, call)) or whole


def _cut(flow: Dataflow, view: View, call: relax.Call) -> View | None:
    """A slice without gaps, or one index of an axis."""
    start, axes = list(view.start), list(view.axes)
    if operator_of(call) == "take":
        if call.attrs.axis is None or call.ty.ndim != len(axes) - 1:
            return None
        cuts = [(call.attrs.axis, flow.number(call.args[1]))]
        del axes[call.attrs.axis]
    else:
        along, firsts, _, *steps = ([_whole_number(x) for x in y.fields] for y in call.args[1:])
        if None in along or any(step != 1 for each in steps for step in each):
            return None
        cuts = list(zip(along, firsts, strict=True))
    for axis, first in cuts:
        length, (source_axis, step) = view.shape[axis], view.axes[axis]
        if first is None or not isinstance(length, int) or not 0 <= first < length:
            return None
        start[source_axis] += int(first) * step
    return View(view.source, shape_of(call), tuple(axes), tuple(start))


def _whole_number(value: relax.Expr) -> int | None:
    number = getattr(value, "value", None)
    return number if isinstance(number, int) else None


def _split(view: View, shape: Sizes) -> View | None:
    """The view reshaped, if that only splits axes, and adds or drops those of length 1."""
    old = [
        (length, axis) for length, axis in zip(view.shape, view.axes, strict=True) if length != 1
    ]
    axes: list[Axis] = []
    parts: list[Size] = []  # The lengths that the last old axis has been split into so far.
    for length in reversed(shape):
        if length == 1:
            axes.insert(0, (0, 0))
            continue
        whole, (axis, step) = old[-1] if old else (0, (0, 0))
        axes.insert(0, (axis, step * math.prod(parts)))
        parts.append(length)
        if math.prod(parts) == whole:
            old, parts = old[:-1], []
    return None if old or parts else replace(view, shape=shape, axes=tuple(axes))
