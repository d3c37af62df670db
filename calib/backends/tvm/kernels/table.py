"""Dequantizing rows of a table, from the same packed words that a tied output layer uses."""

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.program import Expr, Program, cast, join, load, splat
from calib.backends.tvm.kernels.spans import spans
from calib.backends.tvm.kernels.words import Blocks, Words


def build_table(
    levels: np.ndarray, scales: np.ndarray | Blocks, count: Expr, index_type: str, dot: Dot
) -> Kernel:
    """Called as `function(indices, *constants, output)`. Indices are clipped to the table."""
    program, (height, depth) = Program(), levels.shape
    indices = program.parameter("indices", [count], index_type)
    words = Words(program, levels, scales if isinstance(scales, Blocks) else None, dot.width)
    by_row = None if isinstance(scales, Blocks) else program.constant("scales", scales)
    output = program.parameter("output", [count, depth], "float32")
    with program.loop("place", count) as place:
        row = program.let(cast("int32", tirx.max(tirx.min(load(indices, place), height - 1), 0)))
        panel, lane = program.let(row // dot.width), program.let(row % dot.width)
        for at, lanes in spans(program, depth, words.per_word):
            word = load(words.buffer, words.index(panel, at // words.per_word, lane))
            shifts = join([tirx.const(words.shift_of(i), "int32") for i in range(lanes)], lanes)
            scale = (
                words.scales(panel, at // words.block, lane, 1)
                if by_row is None
                else load(by_row, row)
            )
            values = cast("float32", words.level(splat(word, lanes), shifts))
            program.store(output, place * depth + at, values * splat(scale, lanes))
    return program.finish()
