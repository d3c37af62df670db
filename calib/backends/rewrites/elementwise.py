"""Elementwise operators, in the forms that runtimes tend to overlook."""

import math

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import UnsupportedError, array_of, attribute, known


@rewrites("Softplus")
def stable_softplus(node: ir.Node, build: Builder) -> ir.Value:
    """Softplus in a form whose exponential cannot overflow."""
    x = node.inputs[0]
    return build.Add(build.Relu(x), build.Log(build.Add(build.Exp(build.Neg(build.Abs(x))), 1)))


@rewrites("IsInf")
def infinity_by_comparing(node: ir.Node, build: Builder) -> ir.Value:
    x = node.inputs[0]
    # Nothing equals NaN, so it stands for a sign that is not looked for.
    high = math.inf if attribute(node, "detect_positive", 1) else math.nan
    low = -math.inf if attribute(node, "detect_negative", 1) else math.nan
    return build.Or(build.Equal(x, high), build.Equal(x, low))


@rewrites("Pow")
def power_of_like_floats(node: ir.Node, build: Builder) -> ir.Value | None:
    """Cast the base and the exponent to one floating-point type."""
    base, exponent = node.inputs
    assert base is not None and exponent is not None
    if base.dtype is None or (base.dtype.is_floating_point() and exponent.dtype == base.dtype):
        return None
    if base.dtype.is_floating_point():
        return build.Pow(base, build.Cast(exponent, to=int(base.dtype)))
    wide = (build.Cast(each, to=int(ir.DataType.DOUBLE)) for each in node.inputs)
    return build.Cast(build.Pow(*wide), to=int(base.dtype))


@rewrites("Pow")
def small_power_by_multiplying(node: ir.Node, build: Builder) -> ir.Value | None:
    """Write a cube or fourth power, as in GELU, as products, to avoid a libm call per element."""
    x, exponent = node.inputs[0], array_of(node.inputs[1])
    if exponent is None or exponent.ndim or exponent not in (3, 4):
        return None
    square = build.Mul(x, x)
    return build.Mul(square, x if exponent == 3 else square)


@rewrites("Dropout")
def drop_nothing(node: ir.Node, build: Builder) -> list[ir.Value]:
    x = node.inputs[0]
    assert x is not None
    if known(node, 2, False) and known(node, 1, 0.5):
        raise UnsupportedError("in training mode it draws random numbers")
    if len(node.outputs) == 1:
        return [x]
    return [x, build.Expand(np.array(True), build.Shape(x))]


@rewrites("BitShift")
def shift_out_every_bit(node: ir.Node, build: Builder) -> ir.Value:
    """Make a shift by the type's width or more clear every bit. A processor wraps the count."""
    x, count = node.inputs
    assert x is not None and x.dtype is not None
    last = x.dtype.bitwidth - 1
    is_within = build.And(build.GreaterOrEqual(count, 0), build.LessOrEqual(count, last))
    y = build.BitShift(x, build.Where(is_within, count, last), **node.attributes)
    if x.dtype.is_signed() and attribute(node, "direction") == "RIGHT":
        return y  # Only copies of the sign are left.
    return build.Where(is_within, y, 0)
