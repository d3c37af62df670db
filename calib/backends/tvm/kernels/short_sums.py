"""Exact 8-bit products on AVX2, added in 16 bits wherever the inputs are small enough.

vpmaddubsw adds pairs of products in 16 bits, and widening them takes a second multiplication. It is
faster to widen once for four steps, but 255 x 127 leaves no room for that. Most inputs are far
smaller, though, and by Cauchy and Schwarz `|x . w| <= |x| |w|`. So each block of a tile is listed
under the longest sum that cannot overflow, and each list has a loop of its own.
"""

import functools
from typing import NamedTuple

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import number
from calib.backends.tvm.kernels.instructions import (
    INTEGER_DOTS,
    Dot,
    add_pairs,
    in_order,
    join_pairs,
    saturating_add,
)
from calib.backends.tvm.kernels.packing import overlapping, pad_to_multiple
from calib.backends.tvm.kernels.panels import Lookahead, Panels, Sums, TileRows
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    cast,
    ceil_div,
    join,
    load,
    splat,
    zeros,
)
from calib.backends.tvm.kernels.spans import filled

_WORD = 4  # Inputs in one step.
# A block takes one word from each quarter of a row, so that a vector can test many blocks at once.
_QUARTERS = 4
_RUNS = (4, 2)  # The steps that are added in 16 bits, on each list but the last.
_BYTES, _LINE = 32, 64  # Of a vector, and of a cache line.
LEAST_LENGTH = 64  # In a shorter row, the last quarter could overlap more than one other.


class _Step(NamedTuple):
    inputs: list[Expr]  # A word of each row.
    weights: list[Expr]


class ShortSumPanels(Panels):
    """Weights as [panel, block, quarter, output, input of the word]."""

    def __init__(self, matrices: np.ndarray, dot: Dot) -> None:
        self.dot, self.length = dot, matrices.shape[2]
        self._blocks = ceil_div(self.length, _QUARTERS * _WORD)
        quarter = self._blocks * _WORD
        # The last quarter overlaps the one before, where its weights are zero.
        self._quarters = [min(i * quarter, self.length - quarter) for i in range(_QUARTERS)]
        split = overlapping(pad_to_multiple(matrices, 1, dot.width), 2, quarter)
        split[..., -quarter:][..., : -self.length % quarter] = 0
        split = split.reshape(-1, dot.width, _QUARTERS, quarter)
        self._limits = np.stack([_limits(split, run) for run in _RUNS])
        self._packed = split.view(np.int32).transpose(0, 3, 2, 1).copy().view(np.int8)
        self.panel_bytes = self._packed[0].nbytes

    def declare(self, program: Program) -> None:
        self._program = program
        self._weights = program.constant("weights", self._packed)
        self._most = program.constant("limits", self._limits)

    def declare_scratch(self, tiles: int) -> None:
        scratch, lists = self._program.scratch, tiles * (len(_RUNS) + 1)
        self._kinds = scratch("kinds", self._blocks, "int32")
        self._lists = scratch("lists", lists * self._blocks, "int32")
        self._counts = scratch("counts", lists, "int32")

    def inspect(self, inputs: Buffer, rows: TileRows) -> None:
        program, blocks, words = self._program, self._blocks, _BYTES // _WORD
        with program.loop("vector", ceil_div(blocks, words)) as vector:
            block = program.let(tirx.min(vector * words, max(blocks - words, 0)))
            program.store(self._kinds, block, self._choose_lists(inputs, rows, block))
        lists = range(len(_RUNS) + 1)
        counts = [program.variable("count", tirx.const(0, "int32")) for _ in lists]
        with program.loop("block", blocks) as block:
            kind = program.let(load(self._kinds, block))
            for i, count in enumerate(counts):  # With no branch to mispredict.
                program.store(self._lists, _list(rows, i) * blocks + load(count, 0), block)
                program.assign(count, load(count, 0) + tirx.Select(kind == i, 1, 0))
        for i, count in enumerate(counts):
            program.store(self._counts, _list(rows, i), load(count, 0))

    def _choose_lists(self, inputs: Buffer, rows: TileRows, block: Expr) -> Expr:
        """The number of the first list that is safe, for a vector of blocks."""
        program, words = self._program, min(self._blocks, _BYTES // _WORD)

        def squares(start: Expr) -> Expr:
            x = program.let(filled(load(inputs, start + block * _WORD, words * _WORD), _BYTES))
            halves = tirx.reinterpret(f"int8x{_BYTES}", x >> number(1, _BYTES, "uint8"))
            return program.let(add_pairs(zeros("int16", _BYTES // 2), x, halves))

        terms = [[squares(row + at) for at in self._quarters] for row in rows.starts]
        kinds = number(len(_RUNS), _BYTES // _WORD, "int32")
        for i, run in reversed(list(enumerate(_RUNS))):
            runs = (row[at : at + run] for row in terms for at in range(0, _QUARTERS, run))
            largest = functools.reduce(
                tirx.Max, (functools.reduce(saturating_add, x) for x in runs)
            )
            most = filled(load(self._most, (i * self._blocks + block) * 2, words * 2), _BYTES // 2)
            excess = tirx.reinterpret("int32x8", tirx.Max(largest, most) - most)
            kinds = tirx.Select(excess == zeros("int32", 8), number(i, 8, "int32"), kinds)
        return join([kinds], words)

    def multiply(self, inputs: Buffer, rows: TileRows, panel: Expr, ahead: Lookahead) -> Sums:
        program, dot = self._program, self.dot
        first = rows.first or [zeros(dot.sum_type, dot.lanes)] * dot.vectors
        sums = [[program.variable("sum", each) for each in first] for _ in rows.starts]
        start = program.let(cast("int64", panel * self.panel_bytes))
        size = _QUARTERS * _WORD * dot.width  # Of a block's weights.
        for kind, run in enumerate((*_RUNS, None)):
            listed = program.let(_list(rows, kind))
            with program.loop("entry", load(self._counts, listed)) as entry:
                block = program.let(cast("int64", load(self._lists, listed * self._blocks + entry)))
                if ahead.distance:
                    for line in range(0, ceil_div(size, ahead.passes), _LINE):
                        later = ahead.offset(entry, self._blocks, size) + line
                        program.prefetch(self._weights, start + later)
                steps = self._steps(inputs, rows, block * _WORD, start + block * size)
                if run is None:
                    for step in steps:
                        self._add_wide(sums, step)
                else:
                    for quarter in range(0, _QUARTERS, run):
                        self._add_short(sums, steps[quarter : quarter + run])
        return [[load(total, 0) for total in row] for row in sums]

    def _steps(self, inputs: Buffer, rows: TileRows, word: Expr, weights: Expr) -> list[_Step]:
        vectors = range(self.dot.vectors)
        return [
            _Step(
                [load(inputs, cast("int64", row) + word + at, _WORD) for row in rows.starts],
                [
                    load(self._weights, weights + (i * len(vectors) + v) * _BYTES, _BYTES)
                    for v in vectors
                ],
            )
            for i, at in enumerate(self._quarters)
        ]

    def _add_short(self, sums: Sums, steps: list[_Step]) -> None:
        program = self._program
        pairs = [[zeros("int16", _BYTES // 2) for _ in row] for row in sums]
        for inputs, weights in steps:
            vectors = list(map(program.let, weights))
            for row, x in zip(pairs, map(program.let, inputs), strict=True):
                row[:] = [
                    program.let(in_order(add_pairs(a, x, w)))
                    for a, w in zip(row, vectors, strict=True)
                ]
        for totals, row in zip(sums, pairs, strict=True):
            for total, each in zip(totals, row, strict=True):
                program.assign(total, in_order(load(total, 0) + join_pairs(each)))

    def _add_wide(self, sums: Sums, step: _Step) -> None:
        """Any inputs: their even bytes and then their odd ones, in 16 bits."""
        program, eight = self._program, number(8, _BYTES // 2, "int16")
        for is_even in (True, False):
            halves = (tirx.reinterpret("int16x16", w) for w in step.weights)
            vectors = [program.let((w << eight if is_even else w) >> eight) for w in halves]
            for totals, x in zip(sums, step.inputs, strict=True):
                word = tirx.reinterpret("uint16x16", splat(tirx.reinterpret("int32", x), 8))
                part = (
                    word & number(255, 16, "uint16") if is_even else word >> number(8, 16, "uint16")
                )
                part = program.let(tirx.reinterpret("int16x16", part))
                for total, w in zip(totals, vectors, strict=True):
                    program.assign(total, INTEGER_DOTS["avx2"].step(load(total, 0), part, w))


def _list(rows: TileRows, kind: int) -> Expr:
    return rows.number * (len(_RUNS) + 1) + kind


def _limits(weights: np.ndarray, run: int) -> np.ndarray:
    """For each 16-bit lane of each block, the largest safe sum of `x * (x // 2)` over a run."""
    flat = weights.reshape(-1, _QUARTERS // run, run, weights.shape[-1])
    # Inputs are never negative, so weights of opposite signs only cancel.
    sides = (
        np.square(side, dtype=np.int32).sum(axis=2, dtype=np.int32)
        for side in (flat.clip(0), flat.clip(max=0))
    )
    heaviest = np.maximum(*((side[..., ::2] + side[..., 1::2]).max(axis=(0, 1)) for side in sides))
    norm = 32767 / np.sqrt(heaviest.clip(1))
    # Halving rounds down, which takes off at most `sum(x) / 2`, and `sum(x) <= sqrt(n) |x|`.
    limits = (norm**2 - np.sqrt(2 * run) * norm) / 2
    return limits.clip(0, 32766).astype(np.int16)  # A sum that saturated must fail.
