"""The corners of reductions: no axes, booleans, infinities, and running products."""

import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import attribute, known, length, rank

# What each does to a single element.
_OF_ONE = {
    "ReduceL1": "Abs",
    "ReduceL2": "Abs",
    "ReduceLogSum": "Log",
    "ReduceLogSumExp": "Identity",
    "ReduceMax": "Identity",
    "ReduceMean": "Identity",
    "ReduceMin": "Identity",
    "ReduceProd": "Identity",
    "ReduceSum": "Identity",
    "ReduceSumSquare": "Mul",
}


@rewrites(*_OF_ONE)
def reduce_some_axes(node: ir.Node, build: Builder) -> ir.Value | None:
    """Remove `noop_with_empty_axes`, so that a reduction with no axes always reduces them all."""
    x = node.inputs[0]
    if _axes(node):
        node.attributes.pop("noop_with_empty_axes", None)
    elif attribute(node, "noop_with_empty_axes", 0):
        op = _OF_ONE[node.op_type]
        return build.op(op, *[x] * (2 if op == "Mul" else 1))
    else:
        node.attributes.pop("axes", None)
        node.resize_inputs(1)
    return None


@rewrites("ReduceMax", "ReduceMin")
def reduce_booleans_as_integers(node: ir.Node, build: Builder) -> ir.Value | None:
    x, *axes = node.inputs
    if x is None or x.dtype != ir.DataType.BOOL:
        return None
    numbers = build.Cast(x, to=int(ir.DataType.INT32))
    return build.Greater(build.op(node.op_type, numbers, *axes, **node.attributes), 0)


@rewrites("ReduceLogSumExp")
def stable_log_sum_exp(node: ir.Node, build: Builder) -> ir.Value | None:
    """LogSumExp with its finite maximum subtracted first. List it after `reduce_some_axes`."""
    x = node.inputs[0]
    if x is None or x.dtype is None or not x.dtype.is_floating_point():
        return None
    axes = _axes(node) or list(range(rank(x)))
    top = build.reduce("ReduceMax", x, axes)
    shift = build.Where(build.Less(build.Abs(top), float("inf")), top, 0)
    total = build.reduce("ReduceSum", build.Exp(build.Sub(x, shift)), axes)
    y = build.Add(build.Log(total), shift)
    return y if attribute(node, "keepdims", 1) or not axes else build.Squeeze(y, axes)


@rewrites("CumProd")
def running_product_by_doubling(node: ir.Node, build: Builder) -> ir.Value:
    """CumProd in log2(n) steps, each of which multiplies by a copy shifted twice as far."""
    x = node.inputs[0]
    assert x is not None
    axes, backwards = rank(x), attribute(node, "reverse", 0)
    axis = known(node, 1).item() % axes
    size = length(x, axis)

    def shifted(y: ir.Value, distance: int) -> ir.Value:
        pads = [0] * 2 * axes
        pads[axis + axes * backwards] = distance
        start = distance * backwards
        return build.slice(build.Pad(y, pads, 1), axis, start, start + size)

    if attribute(node, "exclusive", 0):
        x = shifted(x, 1)
    for power in range((size - 1).bit_length()):
        x = build.Mul(x, shifted(x, 2**power))
    return x


def _axes(node: ir.Node) -> list[int]:
    given = known(node, 1)
    return attribute(node, "axes", []) if given is None else given.ravel().tolist()
