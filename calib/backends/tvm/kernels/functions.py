"""Functions of float32 vectors, as polynomials: LLVM would call libm once for each lane."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.program import Expr, Program, cast, lanes_of, splat, vector_type

# Adding this to a small float rounds it half to even, and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23

_NEGLIGIBLE = -60.0  # Its exponential is nothing beside 1, yet products with it are not denormal.
_POWER_OF_TWO = [math.log(2) ** n / math.factorial(n) for n in range(7)]
_GELU_REACH = 4.25  # Beyond it, the normal distribution is within 1.1e-5 of 0 or 1.


def number(value: float, lanes: int, dtype: str = "float32") -> Expr:
    return splat(tirx.const(value, dtype), lanes)


def exp_of_negative(program: Program, x: Expr) -> Expr:
    """`exp(x)` for `x <= 0`, to about 1e-6 of its value."""
    lanes = lanes_of(x)
    power = program.let(tirx.Max(number(_NEGLIGIBLE, lanes), x) * number(math.log2(math.e), lanes))
    bits = tirx.reinterpret(vector_type("int32", lanes), power + number(ROUNDER, lanes))
    whole = program.let(bits - number(int(np.float32(ROUNDER).view(np.int32)), lanes, "int32"))
    exponent = (whole + number(127, lanes, "int32")) << number(23, lanes, "int32")
    fraction = _polynomial(_POWER_OF_TWO, program.let(power - cast("float32", whole)))
    return program.let(fraction * tirx.reinterpret(vector_type("float32", lanes), exponent))


def gelu(program: Program, x: Expr) -> Expr:
    """To about 1e-4, which is enough for a result in 8 bits."""
    lanes = lanes_of(x)
    factor = program.let(tirx.Max(number(-_GELU_REACH, lanes), x))
    bounded = program.let(tirx.Min(number(_GELU_REACH, lanes), factor))
    odd = _polynomial(_NORMAL, program.let(bounded * bounded))
    return factor * (bounded * odd + number(0.5, lanes))


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    *lower, value = (number(float(each), lanes_of(x)) for each in coefficients)
    for coefficient in reversed(lower):
        value = value * x + coefficient
    return value


def _fit_normal(terms: int) -> np.ndarray:
    """`p` such that `0.5 + x * p(x * x)` is the normal distribution."""
    x = _GELU_REACH * np.cos(np.linspace(0, np.pi / 2, 200, endpoint=False))
    wanted = np.array([math.erf(each / math.sqrt(2)) / 2 for each in x])
    return np.polynomial.polynomial.polyfit(x * x, wanted / x, terms - 1, w=x * (1 + x))


_NORMAL = list(_fit_normal(9))
