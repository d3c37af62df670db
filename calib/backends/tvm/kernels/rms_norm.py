"""`x / sqrt(mean(x * x) + epsilon) * gains`, a row at a time."""

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import across_lanes
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.program import Program, cast, load, splat, zeros
from calib.backends.tvm.kernels.spans import each_row, filled, spans
from calib.backends.tvm.sizes import Size

_LANES = 32


def build_rms_norm(rows: Size, gains: np.ndarray, epsilon: float) -> Kernel:
    """Called as `function(x, *constants, output)`, in the shape that dense layers take."""
    program, depth = Program(), len(gains)
    x = program.parameter("x", [1, 1, rows, depth], "float32")
    numbers = program.constant("numbers", np.append(gains, epsilon).astype(np.float32))
    output = program.parameter("output", [1, 1, rows, depth], "float32")
    for row in each_row(program, rows, depth):
        start = program.let(cast("int64", row) * depth)
        total = program.variable("total", zeros("float32", _LANES))
        for at, lanes in spans(program, depth, _LANES):
            values = program.let(filled(load(x, start + at, lanes), _LANES))
            program.assign(total, values * values + load(total, 0))
        mean = across_lanes(program, tirx.Add, load(total, 0)) / depth
        factor = program.let(1 / tirx.sqrt(mean + load(numbers, depth)))
        for at, lanes in spans(program, depth, _LANES):
            values = load(x, start + at, lanes) * splat(factor, lanes)
            program.store(output, start + at, values * load(numbers, at, lanes))
    return program.finish()
