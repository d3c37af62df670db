"""The formats of a layer's input and weights. Each is one function in `_FORMATS`."""

from typing import NamedTuple

import numpy as np
from tvm import relax

from calib.backends.tvm.kernels.words import Blocks
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.stored_weights import int4_weights, int8_weights
from calib.backends.tvm.passes.tensors import Order
from calib.formats import Encoding


class Operands(NamedTuple):
    kind: str
    input: relax.Expr
    weights: np.ndarray  # The axis of the outputs goes first.
    encoding: Encoding | None = None  # Of the input.
    weight_scales: np.ndarray | None = None  # One for each output.
    blocks: Blocks | None = None


def choose_operands(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands:
    """The fastest format that computes the same. The weights' axes are put in `order`."""
    return next(filter(None, (read(flow, x, weights, order) for read in _FORMATS)))


def _four_bits(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands | None:
    if (rounded := int4_weights(flow, weights, order)) is None:
        return None
    (levels, blocks), (x, encoding) = rounded, flow.unrounded(x, "uint8")
    ones = np.ones(len(levels), np.float32)
    return Operands("w4a8" if encoding else "w4", x, levels, encoding, ones, blocks)


def _w8a8(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands | None:
    integers, encoding = flow.unrounded(x, "uint8")
    rounded = encoding and int8_weights(flow, weights, order)
    return Operands("int8", integers, rounded[0], encoding, rounded[1]) if rounded else None


def _w8a16(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands | None:
    integers, encoding = flow.unrounded(x, "int16")
    rounded = encoding and encoding.zero_point == 0 and int8_weights(flow, weights, order)
    return Operands("w8a16", integers, rounded[0], encoding, rounded[1]) if rounded else None


def _w8(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands | None:
    """Match `w8`. Weights already folded to float stay float, as that kernel is no slower."""
    rounded = int8_weights(flow, weights, order, may_be_folded=False)
    return Operands("w8", x, rounded[0], None, rounded[1]) if rounded else None


def _float(flow: Dataflow, x: relax.Expr, weights: relax.Expr, order: Order) -> Operands:
    return Operands("float32", x, np.transpose(flow.array(weights), order))


_FORMATS = (_four_bits, _w8a8, _w8a16, _w8, _float)
