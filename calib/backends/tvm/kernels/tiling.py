"""How the pixels of a layer are cut into register tiles, and the tiles into chunks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from calib.backends.tvm.kernels.program import Buffer, Expr, Program, as_expr, cast, ceil_div, load
from calib.backends.tvm.sizes import Size


@dataclass(frozen=True)
class Tiling:
    """A thread gathers the inputs of one chunk, then multiplies them by panel after panel."""

    pixels: Size
    rows: int  # The pixels of a tile.
    chunk_tiles: int  # The most tiles in a chunk.

    @classmethod
    def choose(cls, pixels: Size, max_rows: int, chunk_pixels: int) -> "Tiling":
        if not isinstance(pixels, int):
            return cls(pixels, max_rows, max(chunk_pixels // max_rows, 1))
        # Loading a tile's weights costs about as much as half a row.
        heights = range(min(max_rows, pixels), 0, -1)
        rows = min(heights, key=lambda rows: ceil_div(pixels, rows) * (rows + 0.5))
        tiles = ceil_div(pixels, rows)
        return cls(pixels, rows, ceil_div(tiles, ceil_div(tiles, max(chunk_pixels // rows, 1))))

    @property
    def tiles(self) -> Size:
        return ceil_div(self.pixels, self.rows)

    @property
    def chunks(self) -> Size:
        return ceil_div(self.tiles, self.chunk_tiles)

    @property
    def chunk_pixels(self) -> int:
        return self.chunk_tiles * self.rows

    @contextmanager
    def pixels_of(self, program: Program, chunk: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a chunk's pixels, giving each one's number in the chunk and in the layer."""
        with self.tiles_of(program, chunk) as (tile, first), program.loop("row", self.rows) as row:
            yield tile * self.rows + row, self.pixel(first, row)

    def pixel(self, first: Expr, row: Expr) -> Expr:
        """The pixel in one row of a tile. With fewer pixels than rows, the last is repeated."""
        return (
            first + row if isinstance(self.pixels, int) else tirx.min(first + row, self.pixels - 1)
        )

    @contextmanager
    def tiles_of(self, program: Program, chunk: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a chunk's tiles, giving each one's number in the chunk and its first pixel."""
        tiles, chunks = (cast("int64", as_expr(count)) for count in (self.tiles, self.chunks))
        # Longer chunks are spread evenly, so that every thread gets its share of them.
        wide = cast("int64", tirx.convert(chunk))
        bounds = (tirx.truncdiv(c * tiles, chunks) for c in (wide, wide + 1))
        first, end = (program.let(cast("int32", bound)) for bound in bounds)
        with program.loop("tile", end - first) as tile:
            yield tile, self.first_pixel(program, first + tile)

    def first_pixel(self, program: Program, tile: Expr) -> Expr:
        """A tile's first pixel. The last tile overlaps the one before, so as not to overrun."""
        last = tirx.max(as_expr(self.pixels - self.rows), 0)
        return program.let(tirx.min(tile * self.rows, last))


@contextmanager
def on_change(program: Program, latest: Buffer, value: Expr) -> Iterator[None]:
    """Run the block unless this thread last ran it for the same value."""
    with program.when(load(latest, 0) != value):
        program.assign(latest, value)
        yield
