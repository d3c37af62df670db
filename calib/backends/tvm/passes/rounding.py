"""Recognising a static quantization, and the factors for each channel that come before it."""

import math

import numpy as np
from tvm import relax

from calib.backends.tvm.expressions import known_shape, shape_of
from calib.backends.tvm.kernels.rounding import Rounding
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.formats import Encoding


def written_grid(flow: Dataflow, value: relax.Expr) -> tuple[relax.Expr, Encoding] | None:
    """What the value is a quantization of, if nothing else reads that, and its encoding."""
    call = flow.call(value, "quantize")
    grid = None if call is None else flow.encoding(call)
    if call is None or grid is None or grid.format.dtype not in ("uint8", "int16"):
        return None
    return (call.args[0], grid) if flow.has_one_reader(call.args[0]) else None


def find_rounding(flow: Dataflow, value: relax.Expr) -> tuple[relax.Expr, Rounding] | None:
    """Match `quantize(x * gains)`, where nothing else reads `x`."""
    shape = known_shape(value)
    if not shape or not isinstance(shape[-1], int) or not (found := written_grid(flow, value)):
        return None
    (x, grid), gains = found, np.ones(shape[-1])
    while step := with_row(flow, x, "Mul"):
        x, gains = step[0], gains * step[1]
    return x, Rounding(grid, gains)


def with_row(
    flow: Dataflow, value: relax.Expr, operator: str
) -> tuple[relax.Expr, np.ndarray] | None:
    """Match an "Add" or "Mul" of a constant row and a tensor that nothing else reads."""
    operands = flow.operands(value, operator)
    for x, other in (operands, operands[::-1]) if operands else ():
        if flow.has_one_reader(x) and (row := as_row(flow, other, x)) is not None:
            return x, row
    return None


def as_row(flow: Dataflow, value: relax.Expr, x: relax.Expr) -> np.ndarray | None:
    """A constant that varies only along the last axis of `x`."""
    if not flow.is_constant(value) or not known_shape(x) or value.ty.ndim > x.ty.ndim:
        return None
    depth, (*outer, last) = shape_of(x)[-1], (1, *shape_of(value))
    is_row = isinstance(depth, int) and math.prod(outer) == 1 and last in (1, depth)
    return np.broadcast_to(flow.array(value).ravel(), depth).astype(np.float64) if is_row else None
