"""The integers and scales behind a constant, in the forms that kernels store."""

import numpy as np
from tvm import relax

from calib.backends.tvm.expressions import dtype_of, permutation
from calib.backends.tvm.kernels.words import BLOCK_MULTIPLE, Blocks
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.folding import along_axis
from calib.backends.tvm.passes.tensors import Order

_NEARLY_WHOLE = 1e-4  # Rounding to float32 moves a weight by less than this share of a step.


def int4_weights(
    flow: Dataflow, weights: relax.Expr, order: Order
) -> tuple[np.ndarray, Blocks] | None:
    """A matrix of 4-bit levels with a scale for each block of a row, if that is what it is."""
    weights, order = _unpermuted(flow, weights, order)
    product = flow.call(weights, "multiply")
    if product is None or len(order) != 2:
        return None
    cast, spread = flow.call(product.args[0], "astype"), flow.call(product.args[1], "take")
    if cast is None or spread is None or dtype_of(cast.args[0]) != "int8":
        return None
    levels, (scales, blocks) = flow.array(cast.args[0]), map(flow.array, spread.args)
    if (levels.ndim, scales.ndim, spread.attrs.axis) != (2, 2, order[1]):
        return None
    levels, scales, size = (
        levels.transpose(order),
        scales.transpose(order),
        int((blocks == 0).sum()),
    )
    if blocks.size == size:
        size += -size % BLOCK_MULTIPLE
    fits = (
        size > 0
        and size % BLOCK_MULTIPLE == 0
        and np.array_equal(blocks, np.arange(levels.shape[1]) // size)
        and scales.shape == (len(levels), blocks[-1] + 1)
        and -8 <= levels.min() <= levels.max() <= 7
    )
    return (levels, Blocks(size, scales)) if fits else None


def int8_weights(
    flow: Dataflow, weights: relax.Expr, order: Order, may_be_folded: bool = True
) -> tuple[np.ndarray, np.ndarray] | None:
    """Symmetric int8 levels and a scale for each output, if those are what the weights are."""
    weights, order = _unpermuted(flow, weights, order)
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


def _unpermuted(flow: Dataflow, weights: relax.Expr, order: Order) -> tuple[relax.Expr, Order]:
    while (permuting := flow.call(weights, "permute_dims")) is not None:
        weights, order = permuting.args[0], tuple(permutation(permuting)[axis] for axis in order)
    return weights, order


def _recover_levels(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Recover levels and scales from the floats that `FoldConstant` leaves of a `dequantize`."""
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
