"""LayerNorm and RMSNorm, a row at a time, with the quantization that follows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import across_lanes
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.program import Expr, Program, cast, load, splat, zeros
from calib.backends.tvm.kernels.rounding import Rounder
from calib.backends.tvm.kernels.spans import each_row, filled, spans
from calib.backends.tvm.sizes import Size
from calib.formats import Encoding

_LANES = 32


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

    def mean(term: Callable[[Expr, int], Expr]) -> Expr:
        total = program.variable("total", zeros("float32", _LANES))
        for at, lanes in spans(program, depth, _LANES):
            program.assign(total, filled(term(at, lanes), _LANES) + load(total, 0))
        return program.let(across_lanes(program, tirx.Add, load(total, 0)) / depth)

    def normalise(start: Expr) -> None:
        centre = mean(lambda at, lanes: load(x, start + at, lanes)) if norm.centres else None

        def centred(at: Expr, lanes: int) -> Expr:
            values = load(x, start + at, lanes)
            return values if centre is None else values - splat(centre, lanes)

        variance = mean(lambda *span: centred(*span) * centred(*span))
        factor = program.let(1 / tirx.sqrt(variance + load(numbers, 2 * depth)))
        for at, lanes in spans(program, depth, _LANES):
            gains, biases = (load(numbers, first + at, lanes) for first in (0, depth))
            values = centred(at, lanes) * splat(factor, lanes) * gains + biases
            program.store(output, start + at, rounder(values) if rounder else values)

    for row in each_row(program, rows, depth):
        normalise(program.let(cast("int64", row) * depth))
    return program.finish()
