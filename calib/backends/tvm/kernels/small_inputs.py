"""Exact 8-bit products on AVX2 from one byte a weight, by keeping the inputs small.

vpmaddubsw multiplies unsigned bytes by signed ones, and adds pairs into 16 bits. Here the weights,
plus 128, are the unsigned ones. Then no weights can overflow a sum of products whose positive
inputs, and whose negative ones, add up to at most 127. Nearly all inputs are far below their row's
peak, so a sum takes four. Where those are too large, the excess goes onto a list for the row.
"""

from collections.abc import Callable

from tvm import tirx

from calib.backends.tvm.kernels.functions import across_lanes, number
from calib.backends.tvm.kernels.instructions import VECTORS, add_pairs, join_pairs
from calib.backends.tvm.kernels.panels import Sums
from calib.backends.tvm.kernels.products import Fetch, Products
from calib.backends.tvm.kernels.program import (
    Expr,
    cast,
    join,
    load,
    pick,
    splat,
    zeros,
)
from calib.backends.tvm.kernels.rows import Rows
from calib.formats import Encoding

_LANES, _WORD = 32, 4
_MOST = 127
_ROUNDS = 5  # Each takes 63 or more off an input of up to 255.


def centre_for(grid: Encoding) -> int:
    """The level to count inputs from: the zero-point, unless that is near an end, as after a ReLU.

    Four inputs below 31 can never overflow a sum, and all those above it become smaller.
    """
    return min(max(int(grid.zero_point), _MOST // 4), 255 - _MOST // 4)


class SmallRows(Rows):
    """Rows in int8, each without its centre and its excess, which is listed apart."""

    def declare_scratch(self, count: int, length: int) -> None:
        super().declare_scratch(count, length)
        scratch, room = self._program.scratch, count * _ROUNDS * length // _WORD + 1
        self._centred = scratch("centred", length, "int16")
        self.totals = scratch("totals", count, "int32")
        # Words of excess, the word of its row that each belongs to, and where each row's begin.
        self.excess = scratch("excess", room * _WORD, "int8")
        self.places = scratch("places", room, "int32")
        self.starts = scratch("starts", count + 1, "int32")
        self._program.store(self.starts, 0, zeros("int32", 1))

    def copy(self, row: Expr, place: Expr) -> None:
        """Copy a row and list its excess. Places must be filled in order, from 0."""
        program = self._program
        self._convert(row, place, self._centred, 0, "int16")
        count = program.variable("count", load(self.starts, place))
        total = program.variable("total", zeros("int32", _LANES))
        with program.loop("vector", self._length // _LANES) as vector:
            x = program.let(load(self._centred, vector * _LANES, _LANES))
            at = program.let(place * self.stride + vector * _LANES)
            program.assign(total, load(total, 0) + cast("int32", x))
            program.store(self.values, at, cast("int8", x))
            burden = self._burden(x, (1, _WORD))
            with program.when(across_lanes(program, tirx.Max, burden) > _MOST):
                # If two words together could overflow, all of the second is excess.
                limits = [_MOST if lane & _WORD else 2**15 - 1 for lane in range(_LANES)]
                limit = join([tirx.const(each, "int16") for each in limits], _LANES)
                kept = program.let(
                    tirx.Select(burden > limit, zeros("int16", _LANES), self._fit(x))
                )
                program.store(self.values, at, cast("int8", kept))
                self._list(x - kept, vector * (_LANES // _WORD), count)
        program.store(self.starts, place + 1, load(count, 0))
        program.store(self.totals, place, across_lanes(program, tirx.Add, load(total, 0)))

    def _list(self, excess: Expr, first: Expr, count: Expr) -> None:
        program = self._program
        rest = program.variable("rest", excess)
        with program.loop("round", _ROUNDS):
            left = program.let(load(rest, 0))
            with program.when(across_lanes(program, tirx.Max, tirx.Max(left, -left)) > 0):
                part = program.let(self._fit(left))
                program.assign(rest, left - part)
                for word in range(_LANES // _WORD):
                    inputs = program.let(
                        cast("int8", pick([part], range(_WORD * word, _WORD * (word + 1))))
                    )
                    program.store(self.excess, load(count, 0) * _WORD, inputs)
                    program.store(self.places, load(count, 0), first + word)
                    is_used = tirx.Select(tirx.reinterpret("int32", inputs) != 0, 1, 0)
                    program.assign(count, load(count, 0) + is_used)

    def _fit(self, x: Expr) -> Expr:
        """As much of each pair of inputs as one sum can take."""
        half = number(_MOST // 2, _LANES, "int16")
        is_large = self._burden(x, (1,)) > number(_MOST, _LANES, "int16")
        return tirx.Select(is_large, tirx.Max(tirx.Min(x, half), -half), x)

    def _burden(self, x: Expr, distances: tuple[int, ...]) -> Expr:
        """The larger of the positive sum and the negative sum, over inputs at these distances."""
        sums = []
        for signed in (x, -x):
            total = self._program.let(tirx.Max(signed, zeros("int16", _LANES)))
            for distance in distances:
                others = pick([total], [lane ^ distance for lane in range(_LANES)])
                total = self._program.let(total + others)
            sums.append(total)
        return self._program.let(tirx.Max(*sums))


class SmallProducts(Products):
    """The products for `SmallRows`, with each row's excess added back."""

    def streamed(self, rows: Rows, row: Expr, panels: list[Expr]) -> list[Expr]:
        return self._exact_sums(rows, [row], panels, lambda at: self._arriving(panels, at)[0])[0]

    def tile(self, rows: Rows, places: list[Expr], panel: Expr, fetch: Fetch) -> Sums:
        def read(word: Expr) -> list[Expr]:
            return [load(self._unpacked, self._place(word, i), _LANES) for i in range(VECTORS)]

        return self._exact_sums(rows, places, [panel], read, fetch)

    def _stored(self, panels: list[Expr], word: Expr) -> list[list[Expr]]:
        (vectors,) = super()._stored(panels, word)
        flipped = (vector ^ number(-128, _LANES, "int8") for vector in vectors)
        return [[tirx.reinterpret(f"uint8x{_LANES}", vector) for vector in flipped]]

    def _exact_sums(
        self,
        rows: Rows,
        places: list[Expr],
        panels: list[Expr],
        read: Callable[[Expr], list[Expr]],
        fetch: Fetch | None = None,
    ) -> Sums:
        assert isinstance(rows, SmallRows)
        assert self._offsets is not None
        program, dot, sums = self._program, self._dot, []
        columns = (panel * dot.width + lane for panel, lane in self._columns(panels))
        offsets = [load(self._offsets, column, dot.lanes) for column in columns]
        for place in places:
            start = splat(load(rows.totals, place) * -128, dot.lanes)
            sums.append([program.variable("sum", start + offset) for offset in offsets])

        def add(totals: list[Expr], inputs: list[Expr], words: list[list[Expr]]) -> None:
            inputs = list(map(program.let, inputs))
            for i, total in enumerate(totals):
                pairs = zeros("int16", _LANES // 2)
                for x, vectors in zip(inputs, words, strict=True):
                    pairs = add_pairs(pairs, vectors[i], x)
                program.assign(total, load(total, 0) + join_pairs(pairs))

        starts = [rows.start(place) for place in places]
        with program.loop("turn", tirx.const(self.words.count // 2, "int64")) as turn:
            if fetch:
                fetch(self.words.count // 2)
            both = (2 * turn, 2 * turn + 1)
            words = [list(map(program.let, read(word))) for word in both]
            for start, totals in zip(starts, sums, strict=True):
                add(
                    totals, [load(rows.values, start + word * _WORD, _WORD) for word in both], words
                )
        for place, totals in zip(places, sums, strict=True):
            first = program.let(load(rows.starts, place))
            with program.loop("entry", load(rows.starts, place + 1) - first) as entry:
                x = load(rows.excess, (first + entry) * _WORD, _WORD)
                add(totals, [x], [read(program.let(load(rows.places, first + entry)))])
        return [[cast("float32", load(total, 0)) for total in row] for row in sums]
