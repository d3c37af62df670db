"""The inner loops of a dense layer: rows of inputs times one panel of words, in registers."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.instructions import VECTORS, Dot
from calib.backends.tvm.kernels.packing import pad_to_multiple
from calib.backends.tvm.kernels.panels import Sums
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, cast, ceil_div, load, zeros
from calib.backends.tvm.kernels.rows import Rows
from calib.backends.tvm.kernels.words import Blocks, Words

_LINE_WORDS = 16  # Words in a cache line.
_WORDS_AHEAD = 192  # How far ahead streamed weights are prefetched.
_STREAMED_FLOATS = 16  # Short sums of floats do not wait for one another.

Fetch = Callable[[int], None]  # Called in the body of a loop, with how many turns that has.


class _Weights(NamedTuple):
    """How the inner loop gets its weights."""

    panels: list[Expr]
    inputs: int  # Inputs per iteration.
    read: Callable[[Expr], list[list[Expr]]]  # Gives an iteration's vectors, step by step.


class Products:
    """Emits a dense layer's sums, in float32, with block scales and the zero-point applied."""

    def __init__(
        self, program: Program, levels: np.ndarray, blocks: Blocks | None, dot: Dot, zero_point: int
    ) -> None:
        self._program, self._dot = program, dot
        self.words = Words(program, levels, blocks, dot.width)
        self._is_float = dot.sum_type == "float32"
        self._needs_unpacking = blocks is not None or dot.weight_type != "int8"
        self._offsets = None
        if dot.input_type in ("uint8", "int8"):
            offsets = (dot.input_offset - zero_point) * _row_sums(levels, blocks)
            offsets = offsets.astype(np.float32 if blocks else np.int32)
            self._offsets = program.constant("offsets", pad_to_multiple(offsets, 0, dot.width))

    def declare_scratch(self) -> None:
        if self._needs_unpacking:
            size = self.words.length * self._dot.width
            self._unpacked = self._program.scratch("unpacked", size, self._dot.weight_type)

    def streamed(self, rows: Rows, row: Expr, panels: list[Expr]) -> list[Expr]:
        """One row times several panels, with each weight unpacked as it arrives from memory."""
        weights = _Weights(panels, self.words.per_word, partial(self._arriving, panels))
        most = _STREAMED_FLOATS if self._is_float else self._dot.most_terms
        return self._sums(rows.values, [rows.start(row)], weights, most, self.words.has_blocks)[0]

    def unpack(self, panel: Expr) -> None:
        """Unpack a panel once for all of its tiles. Float weights get their block scales here."""
        if not self._needs_unpacking:
            return
        words, program = self.words, self._program
        with program.loop("word", tirx.const(words.count, "int64")) as word:
            is_scaled = self._is_float and words.has_blocks
            scales = self._scales([panel], word * words.per_word) if is_scaled else None
            for step, vectors in enumerate(self._stored([panel], word)):
                for i, vector in enumerate(vectors):
                    value = vector * scales[i] if scales else vector
                    at = self._place(word * (words.per_word // self._dot.depth) + step, i)
                    program.store(self._unpacked, at, value)

    def tile(self, rows: Rows, places: list[Expr], panel: Expr, fetch: Fetch) -> Sums:
        """Several rows times one panel, after `unpack`."""
        dot, size = self._dot, self._dot.lanes * self._dot.depth

        def read(step: Expr) -> list[list[Expr]]:
            fetch(self.words.length // dot.depth)
            if not self._needs_unpacking:
                return self._stored([panel], step)
            return [[load(self._unpacked, self._place(step, i), size) for i in range(VECTORS)]]

        weights = _Weights([panel], dot.depth, read)
        is_scaled = self.words.has_blocks and not self._is_float
        starts = list(map(rows.start, places))
        return self._sums(rows.values, starts, weights, dot.most_terms, is_scaled)

    def fetcher(self, panel: Expr, part: Expr, parts: Expr) -> Fetch:
        """Prefetches one part of a panel that is needed soon, a little in each turn of a loop.

        All at once, the requests would fill the core's queue and stall it.
        """
        program, size = self._program, self.words.count * self._dot.width
        length = program.let(cast("int64", ceil_div(size, tirx.max(parts, 1))))
        ahead = program.variable("ahead", self.words.index(cast("int64", panel), 0) + part * length)

        def fetch(turns: int) -> None:
            program.prefetch(self.words.buffer, load(ahead, 0))
            program.assign(ahead, load(ahead, 0) + ceil_div(length, turns))

        return fetch

    def _arriving(self, panels: list[Expr], word: Expr) -> list[list[Expr]]:
        for panel, line in product(panels, range(0, self._dot.width, _LINE_WORDS)):
            ahead = self.words.index(panel, word, line) + _WORDS_AHEAD
            self._program.prefetch(self.words.buffer, ahead)
        return self._stored(panels, word)

    def _sums(
        self,
        inputs: Buffer,
        rows: list[Expr],
        weights: _Weights,
        most_terms: int | None,
        is_scaled: bool,
    ) -> Sums:
        """Emit the sums, in runs that each lie within one block and are too short to overflow."""
        program, dot, words = self._program, self._dot, self.words
        whole = words.block if is_scaled else words.length
        fitting = range(words.per_word, min(most_terms or whole, whole) + 1, words.per_word)
        run = max(length for length in fitting if whole % length == 0)
        columns = self._columns(weights.panels)
        first = [zeros("float32", dot.lanes)] * len(columns)
        if self._offsets is not None:
            first = [load(self._offsets, at * dot.width + lane, dot.lanes) for at, lane in columns]
        if run == words.length and not is_scaled:
            sums = self._run(inputs, rows, weights, 0, run)
            if self._offsets is not None:
                sums = [[a + b for a, b in zip(row, first, strict=True)] for row in sums]
            return [[cast("float32", each) for each in row] for row in sums]

        totals = [[program.variable("total", each) for each in first] for _ in rows]
        with program.loop("run", tirx.const(words.length // run, "int64")) as index:
            sums = self._run(inputs, rows, weights, index, run)
            scales = self._scales(weights.panels, index * run) if is_scaled else None
            for row, parts in zip(totals, sums, strict=True):
                for i, (total, part) in enumerate(zip(row, parts, strict=True)):
                    term = cast("float32", part) * scales[i] if scales else cast("float32", part)
                    program.assign(total, term + load(total, 0))
        return [[load(total, 0) for total in row] for row in totals]

    def _run(
        self, inputs: Buffer, rows: list[Expr], weights: _Weights, index: Expr, length: int
    ) -> Sums:
        program, dot = self._program, self._dot
        zero = zeros(dot.sum_type, dot.lanes * 4 // np.dtype(dot.sum_type).itemsize)
        vectors = VECTORS * len(weights.panels)
        sums = [[program.variable("sum", zero) for _ in range(vectors)] for _ in rows]
        turns = length // weights.inputs
        with program.loop("turn", tirx.const(turns, "int64")) as offset:
            turn = program.let(index * turns + offset)
            for step, unpacked in enumerate(weights.read(turn)):
                at = turn * weights.inputs + step * dot.depth
                loaded = list(map(program.let, unpacked))
                for row, totals in zip(rows, sums, strict=True):
                    x = program.let(load(inputs, row + at, dot.depth))
                    for total, w in zip(totals, loaded, strict=True):
                        program.assign(total, dot.step(load(total, 0), x, w))
        return [[dot.widen(load(total, 0)) for total in row] for row in sums]

    def _columns(self, panels: list[Expr]) -> list[tuple[Expr, int]]:
        """Each vector's panel, and its first output there."""
        return list(product(panels, range(0, self._dot.width, self._dot.lanes)))

    def _stored(self, panels: list[Expr], word: Expr) -> list[list[Expr]]:
        words, dot = self.words, self._dot
        starts = (words.index(panel, word, lane) for panel, lane in self._columns(panels))
        packed = (self._program.let(load(words.buffer, start, dot.lanes)) for start in starts)
        return list(map(list, zip(*(words.steps(each, dot) for each in packed), strict=True)))

    def _scales(self, panels: list[Expr], position: Expr) -> list[Expr]:
        block, lanes = tirx.truncdiv(position, self.words.block), self._dot.lanes
        vectors = (self.words.scales(at, block, lane, lanes) for at, lane in self._columns(panels))
        return list(map(self._program.let, vectors))

    def _place(self, step: Expr, vector: int) -> Expr:
        return (step * VECTORS + vector) * self._dot.lanes * self._dot.depth


def _row_sums(levels: np.ndarray, blocks: Blocks | None) -> np.ndarray:
    if blocks is None:
        return levels.sum(axis=1, dtype=np.int64)
    split = pad_to_multiple(levels, 1, blocks.size).reshape(len(levels), -1, blocks.size)
    return (split.sum(axis=2, dtype=np.int32) * blocks.scales.astype(np.float64)).sum(axis=1)
