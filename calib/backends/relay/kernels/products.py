"""Matrix products: a tile of rows times a panel of weights, summed in registers."""

from collections.abc import Sequence

import numpy as np

from calib.backends.relay.kernels.instructions import VECTORS, Dot
from calib.backends.relay.kernels.program import (
    Buffer,
    Expr,
    Program,
    cast,
    ceil_div,
    current,
    load,
    zeros,
)


def pack_panels(matrices: np.ndarray, dot: Dot) -> np.ndarray:
    """[matrix, output, input] to [matrix, panel, step, output of the panel, input of the step].

    The last panel overlaps the one before, as `block_start` says.
    """
    count, outputs, inputs = matrices.shape
    padded = np.pad(matrices, [(0, 0), (0, max(dot.width - outputs, 0)), (0, -inputs % dot.depth)])
    starts = np.minimum(np.arange(0, outputs, dot.width), padded.shape[1] - dot.width)
    panels = padded[:, starts[:, None] + np.arange(dot.width)]
    return panels.reshape(count, len(starts), dot.width, -1, dot.depth).swapaxes(2, 3)


class Tile:
    """The sums of the rows that begin at `starts` in `inputs`."""

    def __init__(self, program: Program, dot: Dot, inputs: Buffer, starts: Sequence[Expr]) -> None:
        self._program, self._dot, self._inputs, self._starts = program, dot, inputs, starts
        zero = zeros("uint32", dot.lanes)
        self._sums = [[program.variable(zero) for _ in range(VECTORS)] for _ in starts]

    def multiply(self, weights: Buffer, panel: Expr, ahead: int, tile: Expr, tiles: int) -> None:
        """Add the products with a panel.

        Between them, the `tiles` that use it fetch the one that is `ahead` of it from memory.
        """
        program, dot = self._program, self._dot
        steps, size = int(weights.shape[-3]), dot.lanes * dot.depth
        with program.loop(steps, "step") as step:
            share = (tile * steps + step) * ceil_div(VECTORS * size, tiles)
            program.prefetch(weights, (panel + ahead) * steps * VECTORS * size + share)
            first = (panel * steps + step) * VECTORS
            vectors = {at: load(weights, (first + at) * size, size) for at in range(VECTORS)}
            self.add_step(step, vectors)

    def add_step(self, step: Expr, vectors: dict[int, Expr]) -> None:
        """Add the products of one step, for these vectors of the panel."""
        program, dot = self._program, self._dot
        weights = {at: cast(dot.weight_type, program.named(each)) for at, each in vectors.items()}
        for start, sums in zip(self._starts, self._sums, strict=True):
            values = program.named(load(self._inputs, start + step * dot.depth, dot.depth))
            for at, vector in weights.items():
                program.store(sums[at], 0, dot.step(current(sums[at]), values, vector))

    def store(self, buffer: Buffer, start: Expr, stride: int) -> None:
        for row, sums in enumerate(self._sums):
            for at, total in enumerate(sums):
                self._program.store(
                    buffer, start + row * stride + at * self._dot.lanes, current(total)
                )
