"""The inner loop of a convolution: a few pixels times one panel of weights, in registers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.packing import pack_panels
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, cast, ceil_div, load, zeros

Sums = list[list[Expr]]  # The vectors of each row of a tile.


class TileRows(NamedTuple):
    starts: list[Expr]  # Where each row begins in the inputs.
    first: Sequence[Expr] = ()  # The vectors that each row's sums start from, if not zeros.
    number: Expr = 0  # The tile's place in its chunk.


class Panels(ABC):
    """Matrices of weights, cut into panels of one register tile's width and numbered in order."""

    dot: Dot
    length: int  # The inputs that each row must hold. Those past the matrix may be anything.
    panel_bytes: int

    @abstractmethod
    def declare(self, program: Program) -> None:
        """Add the weights to the program's constants."""

    def declare_scratch(self, tiles: int) -> None:  # noqa: B027
        """Give this thread room for what `inspect` finds out about so many tiles."""

    def inspect(self, inputs: Buffer, rows: TileRows) -> None:  # noqa: B027
        """Look at a tile's inputs once, before any panel multiplies them."""

    @abstractmethod
    def multiply(self, inputs: Buffer, rows: TileRows, panel: Expr, ahead: "Lookahead") -> Sums:
        """Emit the product of a panel and a tile's rows."""


class Lookahead(NamedTuple):
    """Prefetching: the `passes` over one panel each fetch part of the panel `distance` ahead."""

    distance: int
    turn: Expr
    passes: int

    def offset(self, step: Expr, steps: int, step_size: int) -> Expr:
        share = -(-step_size // self.passes)
        return self.distance * steps * step_size + (self.turn * steps + step) * share


class PlainPanels(Panels):
    """Weights in the order of the inputs."""

    def __init__(self, matrices: np.ndarray, dot: Dot) -> None:
        self.dot = dot
        self._packed = pack_panels(matrices, dot)
        self._steps = self._packed.shape[2]
        self.length = self._steps * dot.depth
        self.panel_bytes = self._packed[0, 0].nbytes

    def declare(self, program: Program) -> None:
        self._program = program
        self._weights = program.constant("weights", self._packed)

    def multiply(self, inputs: Buffer, rows: TileRows, panel: Expr, ahead: Lookahead) -> Sums:
        program, dot = self._program, self.dot
        start = program.let(panel * self._steps * dot.width * dot.depth)
        if dot.most_terms is None or self.length <= dot.most_terms:
            tile = Tile(program, dot, len(rows.starts), rows.first)
            return self._add(tile, inputs, rows.starts, start, ahead, 0, self._steps)

        # The integer sums move into float32 ones before they can overflow.
        length = dot.most_terms // dot.depth
        zero = [zeros("float32", dot.lanes)] * dot.vectors
        totals = [[program.variable("total", each) for each in zero] for _ in rows.starts]
        with program.loop("part", ceil_div(self._steps, length)) as part:
            steps = program.let(tirx.min(length, self._steps - part * length))
            tile = Tile(program, dot, len(rows.starts))
            sums = self._add(tile, inputs, rows.starts, start, ahead, part * length, steps)
            for total, value in zip(chain(*totals), chain(*sums), strict=True):
                program.assign(total, load(total, 0) + cast("float32", value))
        return [[load(total, 0) for total in row] for row in totals]

    def _add(
        self,
        tile: "Tile",
        inputs: Buffer,
        rows: list[Expr],
        start: Expr,
        ahead: Lookahead,
        first: Expr,
        steps: Expr,
    ) -> Sums:
        """Emit the sums over some steps of the panel whose weights begin at `start`."""
        program, dot = self._program, self.dot
        size = dot.width * dot.depth
        with program.loop("step", steps) as count:
            step = first + count
            if ahead.distance:
                program.prefetch(self._weights, start + ahead.offset(step, self._steps, size))
            values = [load(inputs, row + step * dot.depth, dot.depth) for row in rows]
            tile.add_products(values, self._weights, start + step * size)
        return tile.sums


class Tile:
    """Sums in registers. Each row starts from the vectors `first`, or from zero."""

    def __init__(self, program: Program, dot: Dot, rows: int, first: Sequence[Expr] = ()) -> None:
        self._program, self._dot = program, dot
        first = first or [zeros(dot.sum_type, dot.lanes)] * dot.vectors
        self._sums = [[program.variable("sum", each) for each in first] for _ in range(rows)]

    @property
    def sums(self) -> Sums:
        return [[load(total, 0) for total in row] for row in self._sums]

    def add_products(self, values: list[Expr], weights: Buffer, start: Expr) -> None:
        """One step: each row's values times the weights at `start`."""
        program, dot = self._program, self._dot
        size = dot.lanes * dot.depth
        stored = (load(weights, start + i * size, size) for i in range(dot.vectors))
        vectors = [program.let(cast(dot.weight_type, vector)) for vector in stored]
        for value, row in zip(values, self._sums, strict=True):
            x = program.let(value)
            for total, w in zip(row, vectors, strict=True):
                program.assign(total, dot.step(load(total, 0), x, w))


def used_lanes(program: Program, panel: Expr, channels: int, width: int) -> Iterator[int]:
    """Emit the loop's body for whole panels, and again for a last one that is partly used."""
    whole, rest = divmod(channels, width)
    if not whole or not rest:
        yield rest or width
        return
    with program.when(panel < whole):
        yield width
    with program.otherwise():
        yield rest
