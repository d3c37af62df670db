"""Rotary position embedding, written by halves as in ONNX, or whole as in `transformers`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax, tirx

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import dtype_of, known_shape, shape_of, tensor_type
from calib.backends.tvm.kernels.rotary import build_rotary
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.groups import call_kernel
from calib.backends.tvm.passes.strides import broadcasts, innermost, layout_of
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major

# The tensor to rotate, the cosines and the sines.
Inputs = tuple[relax.Expr, relax.Expr, relax.Expr]


@dataclass(frozen=True)
class RotaryGroup:
    name: str
    inputs: Inputs
    order: Order
    kind: str = "rotary"

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        return [innermost(x, -1) for x in inputs]

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        x, cosines, _ = inputs
        stored = list(zip(inputs, self.input_orders(inputs), strict=True))
        layouts = [
            layout_of(each.shape, order, x.rank) for each, order in (*stored, (x, self.order))
        ]
        kernel = build_rotary(x.shape, layouts, int(cosines.shape[-1]))
        arguments = [each.store(order, [math.prod(each.shape)]) for each, order in stored]
        result = tensor_type([math.prod(x.shape)], "float32")
        return call_kernel(x.builder, kernel, self.kind, arguments, result, name)


def find_rotations(flow: Dataflow) -> dict[relax.Var, RotaryGroup]:
    found = ((y, _by_halves(flow, y) or _whole(flow, y)) for y in flow.values)
    return {y: RotaryGroup(y.name, x, row_major(y.ty.ndim)) for y, x in found if x and _fits(*x)}


def _by_halves(flow: Dataflow, result: relax.Expr) -> Inputs | None:
    """`concat(first * cos - second * sin, second * cos + first * sin)`."""
    parts = _joined(flow, result)
    difference = flow.call(parts[0], "subtract") if parts else None
    if difference is None:
        return None
    terms = [_half_times(flow, x) for x in (*difference.args, *flow.operands(parts[1], "Add"))]
    if len(terms) != 4 or terms[0] is None or terms[1] is None:
        return None
    (x, _, cosines), (_, _, sines) = terms[0], terms[1]
    is_turn = terms[:2] == [(x, 0, cosines), (x, 1, sines)]
    is_turn &= set(terms[2:]) == {(x, 1, cosines), (x, 0, sines)}
    return (x, cosines, sines) if is_turn else None


def _whole(flow: Dataflow, result: relax.Expr) -> Inputs | None:
    """`x * cos + concat(-second, first) * sin`."""
    products = [flow.operands(term, "Mul") for term in flow.operands(result, "Add")]
    if not products or not all(products):
        return None
    (x, cosines), (swapped, sines) = products
    parts = _joined(flow, swapped)
    negating = flow.call(parts[0], "negative") if parts else None
    is_turn = negating is not None and [_half(flow, negating.args[0]), _half(flow, parts[1])] == [
        (x, 1),
        (x, 0),
    ]
    return (x, cosines, sines) if is_turn else None


def _fits(x: relax.Expr, cosines: relax.Expr, sines: relax.Expr) -> bool:
    shape, angles = shape_of(x), known_shape(cosines)
    return (
        len(shape) >= 2
        and 0 not in shape
        and dtype_of(x) == "float32"
        and bool(angles)
        and angles == known_shape(sines)
        and shape_of(cosines)[-1] in (shape[-1], shape[-1] // 2)
        and shape_of(cosines)[-1] != 1
        and broadcasts(shape_of(cosines)[:-1], shape[:-1])
    )


def _joined(flow: Dataflow, value: relax.Expr) -> list[relax.Expr]:
    """The two parts of a `concat` along the last axis."""
    call = flow.call(value, "concat")
    if call is None or call.attrs.axis not in (-1, call.ty.ndim - 1):
        return []
    parts = flow.values.get(call.args[0], call.args[0])
    return list(parts.fields) if isinstance(parts, relax.Tuple) and len(parts.fields) == 2 else []


def _half_times(flow: Dataflow, value: relax.Expr) -> tuple[relax.Expr, int, relax.Expr] | None:
    """A `_half`, and what it is multiplied by."""
    factors = flow.operands(value, "Mul")
    half = _half(flow, factors[0]) if factors else None
    return None if half is None else (*half, factors[1])


def _half(flow: Dataflow, value: relax.Expr) -> tuple[relax.Expr, int] | None:
    """If the value is half of a tensor's last axis: that tensor, and which half."""
    call = flow.call(value, "strided_slice")
    whole = None if call is None else known_shape(call.args[0])
    if call is None or not whole or not isinstance(depth := whole[-1], int) or depth % 2:
        return None
    axes, starts, _, *steps = ([*getattr(each, "fields", ())] for each in call.args[1:])
    numbers = (*axes, *starts, *(steps[0] if steps else [tirx.const(1, "int64")]))
    if len(numbers) != 3 or known_shape(call) != (*whole[:-1], depth // 2):
        return None
    _, start, step = map(flow.number, numbers)
    is_half = step == 1 and start in (0, depth // 2, -depth // 2)
    return (flow.resolve(call.args[0]), int(start != 0)) if is_half else None
