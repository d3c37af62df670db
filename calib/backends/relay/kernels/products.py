"""Matrix products: a tile of rows times a panel of weights, summed in registers."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tvm import tir

from calib.backends.relay.kernels.instructions import VECTORS, Dot
from calib.backends.relay.kernels.program import (
    Buffer,
    Expr,
    Program,
    cast,
    ceil_div,
    current,
    load,
    splat,
)

_CHUNK_BYTES = 128 * 1024  # Well inside the second-level cache.
_CHUNK_ROWS = (32, 96)  # Enough to pay for fetching the weights; few enough to keep the outputs.
_CACHE_LINE = 64


class Tiling:
    """Rows are cut into register tiles. A thread prepares a chunk of them for many panels."""

    def __init__(self, count: int, dot: Dot, row_bytes: int) -> None:
        self.count = count
        # Loading a tile's weights costs about as much as half a row.
        heights = range(dot.max_rows, 0, -1)
        self.rows = min(heights, key=lambda rows: ceil_div(count, rows) * (rows + 0.5))
        self.tiles = ceil_div(count, self.rows)
        fitting = int(np.clip(_CHUNK_BYTES // row_bytes, *_CHUNK_ROWS))
        self.chunks = max(round(count / fitting), 1)
        self.chunk_tiles = ceil_div(self.tiles, self.chunks)
        self.chunk_rows = self.chunk_tiles * self.rows

    def tiles_of(self, program: Program, chunk: Expr) -> Expr:
        return program.loop(self._first_tile(chunk + 1) - self._first_tile(chunk), "tile")

    @contextmanager
    def rows_of(self, program: Program, chunk: Expr) -> Iterator[Expr]:
        with self.tiles_of(program, chunk) as tile, program.loop(self.rows, "row") as row:
            yield tile * self.rows + row

    def row(self, chunk: Expr, row_of_chunk: Expr) -> Expr:
        """The number of a row in the whole layer. The last is repeated to fill its tile."""
        return tir.min(self._first_tile(chunk) * self.rows + row_of_chunk, self.count - 1)

    def _first_tile(self, chunk: Expr) -> Expr:
        # Longer chunks are spread evenly, so that every thread gets its share of them.
        wide = cast("int64", chunk) * self.tiles // self.chunks
        return cast("int32", wide)


def pack_panels(matrices: np.ndarray, dot: Dot, length: int) -> np.ndarray:
    """[matrix, output, input] to [matrix, panel, step, output of the panel, input of the step].

    The last panel overlaps the one before, as `block_start` says. Inputs are padded to `length`.
    """
    count, outputs, inputs = matrices.shape
    padded = np.pad(matrices, [(0, 0), (0, max(dot.width - outputs, 0)), (0, length - inputs)])
    starts = np.minimum(np.arange(0, outputs, dot.width), padded.shape[1] - dot.width)
    panels = padded[:, starts[:, None] + np.arange(dot.width)]
    return panels.reshape(count, len(starts), dot.width, -1, dot.depth).swapaxes(2, 3)


def multiply(
    program: Program,
    dot: Dot,
    tiling: Tiling,
    tile: Expr,
    inputs: Buffer,
    start: Expr,
    weights: Buffer,
    panel: Expr,
) -> list[list[Expr]]:
    """Multiply a tile of the rows that begin at `start`. Gives the vectors of each row's sums."""
    steps, size = int(weights.shape[-3]), dot.lanes * dot.depth
    length, step_size = steps * dot.depth, VECTORS * size
    zeros = splat(tir.const(0, "uint32"), dot.lanes)
    sums = [[program.variable(zeros) for _ in range(VECTORS)] for _ in range(tiling.rows)]
    with program.loop(steps, "step") as step:
        # Between them, the tiles of a chunk fetch the next panel from memory.
        ahead = (panel + 1) * steps * step_size + (tile * steps + step) * ceil_div(
            step_size, tiling.chunk_tiles
        )
        address = tir.call_intrin("handle", "tir.address_of", load(weights, ahead))
        program.emit(tir.call_intrin("int32", "tir.prefetch", address, 0, 2, 1))
        first = (panel * steps + step) * step_size
        stored = [load(weights, first + vector * size, size) for vector in range(VECTORS)]
        vectors = [cast(dot.weight_type, program.named(each)) for each in stored]
        for row, totals in enumerate(sums):
            at = start + (tile * tiling.rows + row) * length + step * dot.depth
            values = program.named(load(inputs, at, dot.depth))
            for total, vector in zip(totals, vectors, strict=True):
                program.store(total, 0, dot.step(current(total), values, vector))
    return [[current(total) for total in totals] for totals in sums]
