"""The formats of a layer's input and weights. Each is one function in `_FORMATS`."""

from typing import NamedTuple

import numpy as np
from tvm import relax

from calib.backends.tvm.expressions import permutation
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.folding import along_axis
from calib.backends.tvm.passes.tensors import Order
from calib.formats import Encoding

_NEARLY_WHOLE = 1e-4  # Rounding to float32 moves a weight by less than this share of a step.


class Operands(NamedTuple):
    kind: str
    input: relax.Expr
    weights: np.ndarray  # The axis of the outputs goes first.
    encoding: Encoding | None = None  # Of the input.
    weight_scales: np.ndarray | None = None  # One for each output.


def choose_operands(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands:
    """The fastest format that computes the same. The weights' axes are put in `order`."""
    return next(filter(None, (read(flow, x, weights, order) for read in _FORMATS)))


def _w8a8(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands | None:
    integers, encoding = flow.unrounded(x, "uint8")
    rounded = encoding and _int8_weights(flow, weights, order)
    return Operands("int8", integers, rounded[0], encoding, rounded[1]) if rounded else None


def _w8a16(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands | None:
    integers, encoding = flow.unrounded(x, "int16")
    rounded = encoding and encoding.zero_point == 0 and _int8_weights(flow, weights, order)
    return Operands("w8a16", integers, rounded[0], encoding, rounded[1]) if rounded else None


def _w8(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands | None:
    """Float weights that happen to be whole steps stay as they are: that kernel is no slower."""
    rounded = _int8_weights(flow, weights, order, may_be_folded=False)
    return Operands("w8", x, rounded[0], None, rounded[1]) if rounded else None


def _float(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands:
    return Operands("float32", x, np.transpose(flow.array(weights), order))


_FORMATS = (_w8a8, _w8a16, _w8, _float)


def _int8_weights(
    flow: Dataflow, weights: relax.Expr, order: Order, may_be_folded: bool = True
) -> tuple[np.ndarray, np.ndarray] | None:
    """Symmetric int8 levels and a scale for each output, if those are what the weights are."""
    if (permuting := flow.call(weights, "permute_dims")) is not None:
        axes = permutation(permuting)
        return _int8_weights(
            flow, permuting.args[0], tuple(axes[axis] for axis in order), may_be_folded
        )
    restoring = flow.call(weights, "dequantize")
    if restoring is None:
        return _recover_levels(np.transpose(flow.array(weights), order)) if may_be_folded else None
    levels, *parameters = map(flow.array, restoring.args)
    scales, zero_points = (along_axis(restoring, x) for x in parameters)
    if levels.dtype != np.int8 or zero_points.any():
        levels = levels.astype(np.int64) - zero_points
        if levels.min() < -128 or levels.max() > 127:
            return None
    levels, scales = levels.transpose(order), scales.transpose(order)
    if scales.size != len(scales):
        return None
    return np.asarray(levels, np.int8), np.broadcast_to(scales.ravel(), len(levels)).copy()


def _recover_levels(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The same for floats that are whole steps, as `FoldConstant` leaves of a `dequantize`."""
    if not np.isfinite(weights).all():
        return None
    scales = np.ones(len(weights), np.float32)
    for output, row in enumerate(weights):
        if largest := np.abs(row).max():
            candidates = largest / np.arange(127, 0, -1, dtype=np.float32)
            scales[output] = next((x for x in candidates if x and _are_whole(row / x)), 0)
        if not scales[output]:
            return None
    return np.rint(weights.T / scales).T.astype(np.int8), scales


def _are_whole(steps: np.ndarray) -> bool:
    return bool(np.abs(steps - np.rint(steps)).max() < _NEARLY_WHOLE)
