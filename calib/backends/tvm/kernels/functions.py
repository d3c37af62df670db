"""Functions of float32 vectors, as polynomials: LLVM would call libm once for each lane."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.program import (
    Expr,
    Program,
    cast,
    lanes_of,
    pick,
    splat,
    vector_type,
)

# Adding this to a small float rounds it half to even, and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23
LOWEST = float(np.finfo(np.float32).min)

_NEGLIGIBLE = -60.0  # exp of this is negligible beside 1, yet large enough to avoid denormals.
_POWER_OF_TWO = [math.log(2) ** n / math.factorial(n) for n in range(7)]
# `exp(-x)` is the 32nd power of this polynomial. It decreases up to `_SILU_REACH`, where the
# sigmoid is 1.
_ROOT_OF_EXP = [(-1 / 32) ** n / math.factorial(n) for n in range(5)]
_SILU_REACH = 20.0
# `1 / erfc(x)` is the 16th power of this: Abramowitz and Stegun, formula 7.1.28.
_ROOT_OF_ERFC = (
    1,
    7.05230784e-2,
    4.22820123e-2,
    9.2705272e-3,
    1.520143e-4,
    2.765672e-4,
    4.30638e-5,
)
# The same for the tail of the normal distribution, which is `erfc(x / sqrt 2) / 2`.
_ROOT_OF_TAIL = [term * 2 ** (1 / 16 - n / 2) for n, term in enumerate(_ROOT_OF_ERFC)]
_GELU_REACH = 10.0


def number(value: float, lanes: int, dtype: str = "float32") -> Expr:
    return splat(tirx.const(value, dtype), lanes)


def across_lanes(program: Program, combine: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
    """Combine all lanes into one number. They must be a power of two."""
    while half := lanes_of(x) // 2:
        x = program.let(x)
        x = combine(pick([x], range(half)), pick([x], range(half, 2 * half)))
    return program.let(x)


def exp_of_negative(program: Program, x: Expr) -> Expr:
    """`exp(x)` for `x <= 0`, to about 1e-6 of its value."""
    lanes = lanes_of(x)
    power = program.let(tirx.Max(number(_NEGLIGIBLE, lanes), x) * number(math.log2(math.e), lanes))
    bits = tirx.reinterpret(vector_type("int32", lanes), power + number(ROUNDER, lanes))
    whole = program.let(bits - number(int(np.float32(ROUNDER).view(np.int32)), lanes, "int32"))
    exponent = (whole + number(127, lanes, "int32")) << number(23, lanes, "int32")
    fraction = _polynomial(_POWER_OF_TWO, program.let(power - cast("float32", whole)))
    return program.let(fraction * tirx.reinterpret(vector_type("float32", lanes), exponent))


def _gelu(program: Program, x: Expr) -> Expr:
    lanes = lanes_of(x)
    size = program.let(tirx.Min(number(_GELU_REACH, lanes), tirx.abs(x)))
    tail = size / _squared(program, _polynomial(_ROOT_OF_TAIL, size), times=4)
    return tirx.Max(number(0, lanes), x) - tail


def _tanh_gelu(program: Program, x: Expr) -> Expr:
    slope = 2 * math.sqrt(2 / math.pi)
    return _gated(program, x, x * _polynomial([slope, slope * 0.044715], x * x))


def _silu(program: Program, x: Expr) -> Expr:
    return _gated(program, x, x)


def _gated(program: Program, x: Expr, gate: Expr) -> Expr:
    """`x * sigmoid(gate)`."""
    lanes = lanes_of(x)
    bounded = program.let(tirx.Min(number(_SILU_REACH, lanes), gate))
    root = _squared(program, _polynomial(_ROOT_OF_EXP, bounded), times=4)
    return x / (root * root + number(1, lanes))


def _hard_swish(program: Program, x: Expr) -> Expr:
    zero, slope, half, one = (number(each, lanes_of(x)) for each in (0, 1 / 6, 0.5, 1))
    return x * tirx.Min(one, tirx.Max(zero, x * slope + half))


# Each is within a few millionths of the true function.
ACTIVATIONS: dict[str, Callable[[Program, Expr], Expr]] = {
    "gelu": _gelu,
    "hard_swish": _hard_swish,
    "silu": _silu,
    "tanh_gelu": _tanh_gelu,
}


def _squared(program: Program, x: Expr, times: int) -> Expr:
    x = program.let(x)
    for _ in range(times):
        x = program.let(x * x)
    return x


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    *lower, value = (number(float(each), lanes_of(x)) for each in coefficients)
    for coefficient in reversed(lower):
        value = value * x + coefficient
    return value
