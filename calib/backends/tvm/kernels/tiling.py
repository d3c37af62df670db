"""How the pixels of a layer are cut into register tiles, and the tiles into chunks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from calib.backends.tvm.kernels.program import Buffer, Expr, Program, cast, ceil_div, load


@dataclass(frozen=True)
class Tiling:
    """A thread gathers the inputs of one chunk, then multiplies them by panel after panel."""

    pixels: int
    rows: int  # The pixels of a tile.
    chunks: int

    @classmethod
    def choose(cls, pixels: int, max_rows: int, chunk_pixels: int) -> "Tiling":
        # Loading a tile's weights costs about as much as half a row.
        heights = range(min(max_rows, pixels), 0, -1)
        rows = min(heights, key=lambda rows: ceil_div(pixels, rows) * (rows + 0.5))
        return cls(pixels, rows, ceil_div(ceil_div(pixels, rows), max(chunk_pixels // rows, 1)))

    @property
    def tiles(self) -> int:
        return ceil_div(self.pixels, self.rows)

    @property
    def chunk_tiles(self) -> int:
        """The most tiles in a chunk. Others have one fewer."""
        return ceil_div(self.tiles, self.chunks)

    @property
    def chunk_pixels(self) -> int:
        return self.chunk_tiles * self.rows

    @contextmanager
    def pixels_of(self, program: Program, chunk: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a chunk's pixels, giving each one's number in the chunk and in the layer."""
        with self.tiles_of(program, chunk) as (tile, first), program.loop("row", self.rows) as row:
            yield tile * self.rows + row, first + row

    @contextmanager
    def tiles_of(self, program: Program, chunk: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a chunk's tiles, giving each one's number in the chunk and its first pixel."""
        fewest, longer = divmod(self.tiles, self.chunks)
        # Longer chunks are spread evenly, so that every thread gets its share of them.
        wide = cast("int64", tirx.convert(chunk))
        bounds = (c * fewest + c * longer // self.chunks for c in (wide, wide + 1))
        first, end = (program.let(cast("int32", bound)) for bound in bounds)
        with program.loop("tile", end - first) as tile:
            # The last tile steps back rather than overhang, and repeats a few pixels.
            yield tile, program.let(tirx.min((first + tile) * self.rows, self.pixels - self.rows))


@contextmanager
def on_change(program: Program, latest: Buffer, value: Expr) -> Iterator[None]:
    """Run the block unless this thread last ran it for the same value."""
    with program.when(load(latest, 0) != value):
        program.assign(latest, value)
        yield
