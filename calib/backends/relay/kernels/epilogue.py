"""The elementwise operators that a kernel applies to its sums before it writes them."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence

from tvm import tir

from calib.backends.relay.kernels.layer import Layer
from calib.backends.relay.kernels.program import (
    Buffer,
    Expr,
    Program,
    cast,
    lanes_of,
    like,
    load,
    reinterpret,
    times,
    vector_type,
)

ROUNDER = 1.5 * 2**23  # Adding it to a small float32 leaves the nearest integer in the low bits.
_LN_2 = 0.6931471805599453
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erf.
_ERF_SLOPE = 0.3275911
_ERF_TERMS = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    constant = like(x, coefficients[0])
    return _polynomial(x, coefficients[1:]) * x + constant if coefficients[1:] else constant


def _exp(program: Program, x: Expr) -> Expr:
    """Within a few millionths. LLVM's own would call the C library for each lane."""
    power = program.named(tir.Max(tir.Min(x * like(x, 1 / _LN_2), like(x, 126)), like(x, -126)))
    rounded = program.named(power + like(x, ROUNDER))
    rest = program.named(power - (rounded - like(x, ROUNDER)))
    series = [_LN_2**n / factorial for n, factorial in enumerate((1, 1, 2, 6, 24, 120))]
    bits = vector_type("uint32", lanes_of(x))
    exponent = times(reinterpret(bits, rounded), 2**23)
    return reinterpret(x.dtype, reinterpret(bits, _polynomial(rest, series)) + exponent)


def _sigmoid(program: Program, x: Expr) -> Expr:
    return like(x, 1) / (like(x, 1) + _exp(program, like(x, 0) - x))


def _erf(program: Program, x: Expr) -> Expr:
    t = program.named(like(x, 1) / _polynomial(tir.Max(x, like(x, 0) - x), (1, _ERF_SLOPE)))
    size = program.named(
        like(x, 1) - _polynomial(t, _ERF_TERMS) * _exp(program, like(x, 0) - x * x)
    )
    return tir.Select(x < like(x, 0), like(x, 0) - size, size)


_ARITHMETIC: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": tir.Div,
    "maximum": tir.Max,
    "minimum": tir.Min,
}
_FUNCTIONS = {"sigmoid": _sigmoid, "erf": _erf}
OPERATORS = {*_ARITHMETIC, *_FUNCTIONS, "cast", "reinterpret"}


class Epilogue:
    """`constants` has a row of 32-bit values for each, and `tensors` are shaped like the result."""

    def __init__(
        self, layer: Layer, constants: Buffer, tensors: Sequence[Buffer], result: Buffer
    ) -> None:
        self._layer, self._constants, self._tensors, self._result = (
            layer,
            constants,
            tensors,
            result,
        )

    def write(self, program: Program, pixel: Expr, channel: Expr, sums: Expr) -> None:
        """Finish the int32 sums of some neighbouring channels."""
        channels, lanes = self._layer.channels, lanes_of(sums)
        start = pixel * channels + channel
        steps = self._layer.epilogue
        uses = Counter(read for name, _, *reads in steps if name in OPERATORS for read in reads)
        values: list[Expr] = []
        for name, dtype, *reads in steps:
            vector = vector_type(dtype, lanes)
            if name == "sums":
                value = sums
            elif name == "constant":
                row = load(self._constants, reads[0] * channels + channel, lanes)
                value = reinterpret(vector, row)
            elif name == "tensor":
                value = load(self._tensors[reads[0]], start, lanes)
            elif name == "cast":
                value = cast(dtype, values[reads[0]])
            elif name == "reinterpret":
                value = reinterpret(vector, values[reads[0]])
            elif name in _FUNCTIONS:
                value = _FUNCTIONS[name](program, program.named(values[reads[0]]))
            else:
                value = _ARITHMETIC[name](*(values[read] for read in reads))
            values.append(program.named(value) if uses[len(values)] > 1 else value)
        program.store(self._result, start, values[-1])
