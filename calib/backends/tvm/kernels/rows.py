"""The rows of a dense layer's input, copied by each thread into the form that it multiplies."""

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import ROUNDER, across_lanes, number
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    cast,
    lanes_of,
    load,
    pick,
    splat,
    vector_type,
    zeros,
)
from calib.backends.tvm.kernels.spans import filled, spans
from calib.formats import Encoding

_LANES = 32
_PAIRED_ORDER = (0, 2, 1, 3)  # See `Words.steps`.


class Rows:
    """A thread's copy of some input rows. With a `least_peak`, it quantizes them dynamically."""

    def __init__(
        self,
        program: Program,
        source: Buffer,
        depth: int,
        dot: Dot,
        grid: Encoding | None,
        least_peak: float | None,
    ) -> None:
        self._program, self._source, self._depth = program, source, depth
        self._dot, self._grid = dot, grid
        self.measures = least_peak is not None
        if grid:
            least, most = (level - grid.zero_point for level in grid.format.levels)
            # What is taken off each level: nothing if unsigned, and if wide, all of the zero-point.
            centre = {"uint8": 0, "int8": dot.input_offset}.get(dot.input_type, grid.zero_point)
            shift = -centre if least_peak is None else grid.zero_point - centre
            numbers = [shift, grid.scale, least, most, least_peak or 0]
            self._numbers = self._program.constant("grid", np.array(numbers, np.float32))

    def declare_scratch(self, count: int, length: int) -> None:
        """Room for so many rows, each filled up with zeros to this length."""
        item_bytes = np.dtype(self._dot.input_type).itemsize
        self._length = length
        # Pad the stride, or the rows of a tile would compete for one cache set.
        self.stride = length + (64 // item_bytes if length * item_bytes % 1024 == 0 else 0)
        self.values = self._program.scratch("rows", count * self.stride, self._dot.input_type)
        if self.measures:
            self.peaks = self._program.scratch("peaks", count, "float32")

    def start(self, place: Expr) -> Expr:
        """A row's offset, as int64 so that LLVM need not widen each index in the inner loops."""
        return self._program.let(cast("int64", place) * self.stride)

    def copy(self, row: Expr, place: Expr) -> None:
        self._convert(row, place, self.values, self.start(place), self._dot.input_type)

    def _convert(self, row: Expr, place: Expr, to: Buffer, end: Expr, dtype: str) -> None:
        program = self._program
        start = program.let(cast("int64", row) * self._depth)
        shift, scale, least, most, least_peak = (
            program.let(load(self._numbers, i)) if self._grid else None for i in range(5)
        )
        if self.measures:
            peak = program.let(tirx.Max(least_peak, self._peak(start)))
            program.store(self.peaks, place, peak)
            gain = program.let(1 / peak / scale)
        for at, lanes in spans(program, self._depth, _LANES):
            x = load(self._source, start + at, lanes)
            if self.measures:
                x = tirx.Max(splat(least, lanes), x * splat(gain, lanes))
                x = tirx.Min(splat(most, lanes), x) + ROUNDER
                x = cast(dtype, tirx.reinterpret(vector_type("int32", lanes), x))
            x = cast(dtype, x)
            if self._grid and (self.measures or dtype != "uint8"):
                x = x + splat(cast(dtype, cast("int32", shift)), lanes)
            program.store(to, end + at, self._ordered(program.let(x)))
        written = self._depth + -self._depth % len(_PAIRED_ORDER)
        for at, lanes in spans(program, self._length - written, _LANES):
            program.store(to, end + written + at, zeros(dtype, lanes))

    def _ordered(self, x: Expr) -> Expr:
        """The values padded to whole words, in the order that the dot product takes them."""
        lanes, order = lanes_of(x), _PAIRED_ORDER if self._dot.depth == 2 else range(4)
        picks = [min(word + i, lanes) for word in range(0, lanes, 4) for i in order]
        return pick([x, x - x], picks)

    def _peak(self, start: Expr) -> Expr:
        """A row's largest magnitude, found by comparing bits as integers, so that NaN wins."""
        program = self._program
        top = program.variable("top", zeros("int32", _LANES))
        for at, lanes in spans(program, self._depth, _LANES):
            bits = tirx.reinterpret(
                vector_type("int32", lanes), load(self._source, start + at, lanes)
            )
            sizes = filled(bits & number(2**31 - 1, lanes, "int32"), _LANES)
            program.assign(top, tirx.Max(load(top, 0), sizes))
        return tirx.reinterpret("float32", across_lanes(program, tirx.Max, load(top, 0)))
