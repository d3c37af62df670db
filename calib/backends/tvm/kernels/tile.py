"""The inner loop of every convolution: a few pixels times one panel of weights, in registers."""

from collections.abc import Iterator

from tvm import tirx

from calib.backends.tvm.kernels.instructions import VECTORS, Dot
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, cast, load, splat


def multiply_tile(
    program: Program,
    dot: Dot,
    inputs: Buffer,
    rows: list[Expr],
    weights: Buffer,
    panel: Expr,
    steps: int,
) -> list[list[Expr]]:
    """The vectors of sums for each row. `rows` and `panel` are offsets into their buffers."""
    zero = splat(tirx.const(0, dot.sum_type), dot.lanes)
    sums = [[program.variable("sum", zero) for _ in range(VECTORS)] for _ in rows]
    size = dot.lanes * dot.depth
    with program.loop("step", steps) as step:
        loaded = (load(weights, panel + (step * VECTORS + v) * size, size) for v in range(VECTORS))
        vectors = [program.let(cast(dot.weight_type, vector)) for vector in loaded]
        for row, row_sums in zip(rows, sums, strict=True):
            x = program.let(load(inputs, row + step * dot.depth, dot.depth))
            for total, w in zip(row_sums, vectors, strict=True):
                program.assign(total, dot.step(load(total, 0), x, w))
    return [[load(total, 0) for total in row_sums] for row_sums in sums]


def panel_lanes(program: Program, panel: Expr, channels: int, width: int) -> Iterator[int]:
    """Emit the loop's body for whole panels, and again for a last one that is partly used."""
    whole, rest = divmod(channels, width)
    if not whole or not rest:
        yield rest or width
        return
    with program.when(panel < whole):
        yield width
    with program.otherwise():
        yield rest
