"""How the rows of a matrix product are cut into register tiles, and the tiles into chunks."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tvm import tir

from calib.backends.relay.kernels.instructions import Dot
from calib.backends.relay.kernels.program import Expr, Program, cast, ceil_div

_CHUNK_BYTES = 128 * 1024  # Well inside the second-level cache.
_CHUNK_ROWS = (32, 96)  # Enough to pay for fetching the weights; few enough to keep the outputs.


class Tiling:
    """A thread prepares the rows of one chunk, and multiplies them by panel after panel."""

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
