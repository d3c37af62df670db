"""LayerNorm and RMSNorm, with the quantization that follows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import across_lanes
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.program import (
    Expr,
    Program,
    as_expr,
    cast,
    ceil_div,
    load,
    splat,
    zeros,
)
from calib.backends.tvm.kernels.rounding import Rounder
from calib.backends.tvm.kernels.spans import each_row, filled, spans
from calib.backends.tvm.sizes import Size
from calib.formats import Encoding

_LANES = 16
_ROWS = 4  # Taken at once, since within a row each sum waits for the one before.


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x * x) + epsilon) * gains + biases`, along the last axis."""

    gains: np.ndarray
    biases: np.ndarray
    epsilon: float
    centres: bool  # Whether each row's mean is taken off it first, as in LayerNorm.
    grid: Encoding | None = None  # Of the result.


def build_norm(rows: Size, norm: Norm) -> Kernel:
    """Called as `function(x, *constants, output)`, in the shape that dense layers take."""
    program, depth = Program(), len(norm.gains)
    x = program.parameter("x", [1, 1, rows, depth], "float32")
    terms = np.append(norm.gains, norm.biases) / (norm.grid.scale if norm.grid else 1)
    numbers = program.constant("numbers", np.append(terms, norm.epsilon).astype(np.float32))
    rounder = norm.grid and Rounder(program, norm.grid)
    output = program.parameter("output", [1, 1, rows, depth], element_type(norm.grid))

    def means(term: Callable[[int, Expr, int], Expr]) -> list[Expr]:
        totals = [program.variable("total", zeros("float32", _LANES)) for _ in range(_ROWS)]
        for at, lanes in spans(program, depth, _LANES):
            for row, total in enumerate(totals):
                program.assign(total, filled(term(row, at, lanes), _LANES) + load(total, 0))
        sums = (across_lanes(program, tirx.Add, load(total, 0)) for total in totals)
        return [program.let(each / depth) for each in sums]

    def normalise(starts: list[Expr]) -> None:
        def read(row: int, at: Expr, lanes: int) -> Expr:
            return load(x, starts[row] + at, lanes)

        centres = means(read) if norm.centres else None

        def centred(row: int, at: Expr, lanes: int) -> Expr:
            values = read(row, at, lanes)
            return values - splat(centres[row], lanes) if centres else values

        variances = means(lambda *place: centred(*place) * centred(*place))
        factors = [
            program.let(1 / tirx.sqrt(each + load(numbers, 2 * depth))) for each in variances
        ]
        for at, lanes in spans(program, depth, _LANES):
            gains, biases = (load(numbers, first + at, lanes) for first in (0, depth))
            for row, factor in enumerate(factors):
                values = centred(row, at, lanes) * splat(factor, lanes) * gains + biases
                program.store(output, starts[row] + at, rounder(values) if rounder else values)

    for group in each_row(program, ceil_div(rows, _ROWS), _ROWS * depth):
        places = (tirx.min(group * _ROWS + row, as_expr(rows) - 1) for row in range(_ROWS))
        normalise([program.let(cast("int64", place) * depth) for place in places])
    return program.finish()
