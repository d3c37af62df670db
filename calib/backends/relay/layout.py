"""Keeping the channels last between our kernels.

Each convolution is put between two transpositions. The second is then moved past the operators
that read it, until it meets the next layer's first, or an operator that cannot take it.
"""

import numpy as np
import tvm
from tvm import relay

from calib.backends.relay.expressions import attributes, op_name, rewrite, shape_of, value_of
from calib.backends.relay.fusion import ELEMENTWISE, has_kernel

_BY_LAYOUT = {
    "image.resize2d": relay.image.resize2d,
    "nn.adaptive_avg_pool2d": relay.nn.adaptive_avg_pool2d,
    "nn.avg_pool2d": relay.nn.avg_pool2d,
    "nn.global_max_pool2d": relay.nn.global_max_pool2d,
    "nn.max_pool2d": relay.nn.max_pool2d,
}
_REDUCTIONS = {"max": relay.max, "mean": relay.mean, "sum": relay.sum}
_ELEMENTWISE = {*ELEMENTWISE, "annotation.stop_fusion", "nn.leaky_relu", "round", "tanh", "where"}


def put_channels_last(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, _rule)


def _rule(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
    op, operands = op_name(call), list(call.args)
    if op == "qnn.conv2d" and has_kernel(typed) and call.attrs.data_layout == "NCHW":
        options = attributes(call) | {"data_layout": "NHWC", "out_layout": ""}
        image = _last(operands[0], typed.args[0], 4)
        return _first(relay.qnn.op.conv2d(image, *operands[1:], **options), 4)
    if op == "concatenate" and isinstance(operands[0], relay.Tuple):
        operands = list(operands[0].fields)
    if not any(map(_is_moved, operands)) or not isinstance(typed.checked_type, relay.TensorType):
        return None
    moved = _moved(call, typed, operands)
    return None if moved is None else _first(moved, len(shape_of(typed)))


def _moved(call: relay.Call, typed: relay.Call, operands: list[relay.Expr]) -> relay.Expr | None:
    """The call's result with the channels last, if it can work that way."""
    op, rank = op_name(call), len(shape_of(typed))
    if op in _ELEMENTWISE:
        moved = [_last(*pair, rank) for pair in zip(operands, typed.args, strict=True)]
        return relay.Call(call.op, moved, call.attrs, span=call.span)
    if op == "concatenate" and isinstance(call.args[0], relay.Tuple):
        parts = [_last(*pair, rank) for pair in zip(operands, typed.args[0].fields, strict=True)]
        return relay.concatenate(parts, _order(rank).index(int(call.attrs.axis) % rank))
    if not _is_moved(operands[0]):
        return None
    source, options = operands[0].args[0], attributes(call) if call.attrs else {}
    is_image = options.get("layout") == "NCHW" and not options.get("out_layout")
    if op == "nn.global_avg_pool2d" and is_image:  # Its own schedule takes one channel at a time.
        return relay.nn.avg_pool2d(source, shape_of(typed.args[0])[2:], layout="NHWC")
    if op in _BY_LAYOUT and is_image:
        return _BY_LAYOUT[op](source, **options | {"layout": "NHWC"})
    if op in _REDUCTIONS and call.attrs.keepdims and call.attrs.axis:
        axes = [_order(rank).index(int(axis) % rank) for axis in call.attrs.axis]
        return _REDUCTIONS[op](source, axes, keepdims=True, exclude=bool(call.attrs.exclude))
    if op == "nn.pad":
        widths = [list(map(int, call.attrs.pad_width[axis])) for axis in _order(rank)]
        return relay.nn.pad(source, widths, operands[1], call.attrs.pad_mode)
    shape, before = shape_of(typed), shape_of(typed.args[0])
    if op in ("expand_dims", "squeeze") and rank > 2 and shape[:2] == before[:2]:
        return relay.reshape(source, [shape[axis] for axis in _order(rank)])
    return None


def _order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _first(expr: relay.Expr, rank: int) -> relay.Expr:
    return relay.transpose(expr, np.argsort(_order(rank)).tolist())


def _is_moved(expr: relay.Expr) -> bool:
    """Whether this is what `_first` gives."""
    if op_name(expr) != "transpose" or len(axes := list(map(int, expr.attrs.axes or ()))) < 3:
        return False
    return axes == np.argsort(_order(len(axes))).tolist()


def _last(expr: relay.Expr, typed: relay.Expr, rank: int) -> relay.Expr:
    """An operand with the channels last, as it would be broadcast to this rank."""
    if not (shape := shape_of(typed)):
        return expr
    padded = [1] * (rank - len(shape)) + shape
    if (array := value_of(expr)) is not None:
        return relay.const(np.ascontiguousarray(array.reshape(padded).transpose(_order(rank))))
    if len(shape) < rank:
        expr = relay.reshape(expr, padded)
    return expr.args[0] if _is_moved(expr) else relay.transpose(expr, _order(rank))
