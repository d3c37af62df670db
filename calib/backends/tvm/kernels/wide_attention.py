"""Attention with 16-bit products, which x86 does twice as fast as float32 ones.

It serves a result that is rounded to 8 bits, beside which its error, some 60 dB down, is lost.
All scales are found at run time. Each channel of a head's keys and values is centred and scaled,
and each query is scaled. Keys are taken in blocks that stay in the L1 cache, and a block's weights
are scaled by its own largest, so that many small ones are not lost beside one large one.
"""

import math
from collections.abc import Callable, Iterator

from tvm import tirx

from calib.backends.tvm.kernels.attention import AttentionWriter, finish_attention
from calib.backends.tvm.kernels.functions import (
    LOWEST,
    ROUNDER,
    across_lanes,
    exp_of_negative,
    number,
)
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, WIDE_DOTS, Dot
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.matrices import Attention
from calib.backends.tvm.kernels.panels import Tile
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    as_expr,
    cast,
    ceil_div,
    join,
    lanes_of,
    load,
    splat,
    vector_type,
    zeros,
)
from calib.backends.tvm.kernels.spans import filled, spans
from calib.backends.tvm.kernels.tiling import on_change

_BLOCK_KEYS = 128
# A block's sum of products of these two fits int32.
_TOP_WEIGHT, _TOP_VALUE = 7000, 2100
# `2 ** x` for `|x| <= 1/2`, within 1e-4 of its value.
_POWER_OF_TWO = (0.99992807, 0.69326099, 0.24261112, 0.05517167)
_NEGLIGIBLE = -20.0  # The weight of a score this far below the top rounds to 0.
_TINY = 1e-30  # Keeps a scale from being 0.


def build_wide_attention(attention: Attention, target: str) -> Kernel:
    """Queries and keys must be contiguous along their depth, which must be even."""
    return finish_attention(_WideWriter(attention, WIDE_DOTS[target][0]), FLOAT_DOTS[target])


class _WideWriter(AttentionWriter):
    def __init__(self, attention: Attention, dot: Dot) -> None:
        super().__init__(attention, dot)
        self._block = ceil_div(_BLOCK_KEYS, 2 * dot.max_rows) * 2 * dot.max_rows
        self._top_key = min(math.isqrt((2**31 - 1) // attention.depth), 2**15) - 2
        self._pairs = ceil_div(attention.keys, 2)
        self._padded = ceil_div(attention.outputs, dot.width) * dot.width

    def declare_scratch(self) -> None:
        form, width, scratch = self.form, self.width, self.program.scratch
        self._latest = self.program.variable("latest", tirx.const(-1, "int32"))
        # The last tile of keys may overhang.
        self._keys = scratch("key_rows", (form.keys + self.dot.max_rows) * form.depth, "int16")
        self._values = scratch("value_panels", self._pairs * 2 * self._padded, "int16")
        self._key_steps = scratch("key_steps", form.depth, "float32")
        self._value_steps = scratch("value_steps", self._padded, "float32")
        self._value_centres = scratch("value_centres", self._padded, "float32")
        self._query_rows = scratch("query_rows", width * form.depth, "int16")
        self._query_panel = scratch("query_panel", width * form.depth, "int16")
        self._query_steps = scratch("query_steps", width, "float32")
        self._scores = scratch("scores", self._block * width, "float32")
        self._weights = scratch("weights", self._block * width, "int16")
        self._factors = scratch("factors", 2 * width, "float32")
        self._mixed = scratch("mixed", width * self._padded, "float32")

    def attend(self, matrix: Expr, first: Expr, fresh: Expr) -> None:
        program, width = self.program, self.width
        with on_change(program, self._latest, matrix):
            self._pack_keys()
            self._pack_values()
        self._pack_queries(first)
        with program.loop("vector", self._padded) as vector:
            program.store(self._mixed, vector * width, zeros("float32", width))
        top = program.variable("top", number(LOWEST, width))
        total = program.variable("total", zeros("float32", width))
        with program.loop("block", ceil_div(self.seen, self._block)) as block:
            start = program.let(block * self._block)
            count = program.let(tirx.min(self._block, self.seen - start))
            own_top = self._score_block(first, start, count)
            own_total = self._weigh_block(count, own_top)
            # The sums so far and this block's are brought to the scale of the higher top.
            higher = program.let(tirx.Max(load(top, 0), own_top))
            old, new = (exp_of_negative(program, x - higher) for x in (load(top, 0), own_top))
            program.assign(total, load(total, 0) * old + own_total * new)
            program.assign(top, higher)
            program.store(self._factors, 0, join([old, new], 2 * width))
            self._mix_block(first, fresh, start, count)
        self._finish(first, fresh, load(total, 0))

    def _range(self, read: Callable[[Expr], Expr], top: int) -> tuple[Expr, Expr]:
        """For each lane, the middle of what the keys give, and the step that fits it into ±top."""
        program = self.program
        low, high = (program.variable(name, read(0)) for name in ("low", "high"))
        with program.loop("key", self.form.keys) as key:
            x = program.let(read(key))
            program.assign(low, tirx.Min(load(low, 0), x))
            program.assign(high, tirx.Max(load(high, 0), x))
        centre = program.let((load(low, 0) + load(high, 0)) * 0.5)
        reach = tirx.Max(load(high, 0) - centre, centre - load(low, 0))
        return centre, program.let(reach * (1 / top) + _TINY)

    def _pack_keys(self) -> None:
        """Centring them moves all of a query's scores alike, which the softmax ignores."""
        program, form = self.program, self.form
        for at, lanes in spans(program, form.depth, 2 * self.width):

            def read(key: Expr, at: Expr = at, lanes: int = lanes) -> Expr:
                return self.tensors.keys.load(at, key, lanes)

            centre, step = self._range(read, self._top_key)
            program.store(self._key_steps, at, step)
            gain = program.let(number(1, lanes) / step)
            with program.loop("key", form.keys) as key:
                levels = cast("int16", _rounded((read(key) - centre) * gain))
                program.store(self._keys, key * form.depth + at, levels)

    def _pack_values(self) -> None:
        program, width, last = self.program, self.width, as_expr(self.form.keys) - 1
        for at, lanes in spans(program, self.form.outputs, width):

            def read(key: Expr, at: Expr = at, lanes: int = lanes) -> Expr:
                return filled(program.let(self.tensors.values.load(key, at, lanes)), width)

            centre, step = self._range(read, _TOP_VALUE)
            program.store(self._value_centres, at, centre)
            program.store(self._value_steps, at, step)
            gain = program.let(number(1, width) / step)
            with program.loop("pair", self._pairs) as pair:
                keys = (2 * pair, tirx.min(2 * pair + 1, last))
                both = _paired(*(_rounded((read(key) - centre) * gain) for key in keys))
                program.store(self._values, (at * self._pairs + pair * width) * 2, both)

    def _pack_queries(self, first: Expr) -> None:
        program, depth, width = self.program, self.form.depth, self.width
        with program.loop("lane", width) as lane:
            query = program.let(self.place(first, lane))

            def parts() -> Iterator[tuple[Expr, Expr]]:
                for at, lanes in spans(program, depth, width):
                    x = self.tensors.queries.load(query, at, lanes)
                    yield at, program.let(x * load(self._key_steps, at, lanes))

            peaks = program.variable("peaks", number(_TINY, width))
            for _, x in parts():
                program.assign(peaks, tirx.Max(load(peaks, 0), filled(tirx.abs(x), width)))
            peak = across_lanes(program, tirx.Max, load(peaks, 0))
            program.store(self._query_steps, lane, peak * self.scale * (1 / self._top_key))
            gain = program.let(self._top_key / peak)
            for at, x in parts():
                levels = cast("int16", _rounded(x * splat(gain, lanes_of(x))))
                program.store(self._query_rows, lane * depth + at, levels)
        with program.loop("step", depth // 2) as step:
            pairs = (load(self._query_rows, lane * depth + 2 * step, 2) for lane in range(width))
            words = join([tirx.reinterpret("int32", pair) for pair in pairs], width)
            program.store(self._query_panel, 2 * step * width, _as_pairs(words))

    def _score_block(self, first: Expr, start: Expr, count: Expr) -> Expr:
        """Write the block's masked scores, and return each query's greatest."""
        program, width, rows, depth = self.program, self.width, self.dot.max_rows, self.form.depth
        top = program.variable("top", number(LOWEST, width))
        with program.loop("tile", ceil_div(count, rows)) as tile:
            key = program.let(start + tile * rows)
            places = [(cast("int64", key) + row) * depth for row in range(rows)]
            sums = self._multiply(self._keys, places, 2, self._query_panel, 0, depth // 2)
            for row, total in enumerate(sums):
                with program.when(tile * rows + row < count):
                    score = cast("float32", total) * load(self._query_steps, 0, width)
                    if self.tensors.mask is not None:
                        score = score + self.mask(first, key + row)
                    score = program.let(score)
                    program.store(self._scores, (tile * rows + row) * width, score)
                    program.assign(top, tirx.Max(load(top, 0), score))
        with program.when(count % 2 == 1):
            program.store(self._scores, count * width, number(-math.inf, width))
        return program.let(load(top, 0))

    def _weigh_block(self, count: Expr, top: Expr) -> Expr:
        """Write the block's weights as integers, and return each query's sum of them."""
        program, width = self.program, self.width

        def weight(key: Expr) -> Expr:
            gap = tirx.Max(number(_NEGLIGIBLE, width), load(self._scores, key * width, width) - top)
            gap, per_unit = program.let(gap), number(math.log2(math.e), width)
            whole = program.let(gap * per_unit + ROUNDER)
            fraction = program.let(gap * per_unit + program.let(ROUNDER - whole))
            *terms, power = (number(_TOP_WEIGHT * each, width) for each in _POWER_OF_TWO)
            for term in reversed(terms):
                power = power * fraction + term
            bits = _bits(power) + (_bits(whole) << number(23, width, "int32"))
            return tirx.reinterpret(vector_type("float32", width), bits)

        # Rounding the running total, and not each weight, keeps the share of those under a step.
        total = program.variable("total", zeros("float32", width))
        rounded = program.variable("rounded", _bits(number(ROUNDER, width)))

        def level(key: Expr) -> Expr:
            before = program.let(load(rounded, 0))
            program.assign(total, load(total, 0) + program.let(weight(key)))
            program.assign(rounded, _rounded(load(total, 0)))
            return program.let(load(rounded, 0) - before)

        with program.loop("pair", ceil_div(count, 2)) as pair:
            both = level(2 * pair) | level(2 * pair + 1) << number(16, width, "int32")
            program.store(self._weights, 2 * pair * width, _as_pairs(both))
        return program.let(
            tirx.reinterpret(vector_type("float32", width), load(rounded, 0)) - ROUNDER
        )

    def _mix_block(self, first: Expr, fresh: Expr, start: Expr, count: Expr) -> None:
        program, width = self.program, self.width
        steps = program.let(ceil_div(count, 2))
        for queries, panel in self.output_tiles(first, fresh, width // 4):
            places = [cast("int64", query) * 2 for query in queries]
            values = cast("int64", (panel * self._pairs * 2 + start) * width)
            sums = self._multiply(self._weights, places, 2 * width, self._values, values, steps)
            for query, total in zip(queries, sums, strict=True):
                old, new = (splat(load(self._factors, at + query), width) for at in (0, width))
                at = query * self._padded + panel * width
                mixed = load(self._mixed, at, width) * old + cast("float32", total) * new
                program.store(self._mixed, at, mixed)

    def _finish(self, first: Expr, fresh: Expr, total: Expr) -> None:
        program, width = self.program, self.width
        program.store(self._factors, 0, total)
        with program.loop("query", self.used) as query, program.when(first + query >= fresh):
            whole = program.let(load(self._factors, query))
            # A query for which every key is masked out gives zeros.
            share = program.let(tirx.Select(whole > 0, 1 / whole, number(0, 1)))
            for at, lanes in spans(program, self.form.outputs, width):
                mixed = load(self._mixed, query * self._padded + at, lanes)
                centre = load(self._value_centres, at, lanes) * splat(whole, lanes)
                real = mixed * load(self._value_steps, at, lanes) + centre
                self.tensors.write(first + query, at, real * splat(share, lanes))

    def _multiply(
        self, inputs: Buffer, rows: list[Expr], stride: int, panel: Buffer, start: Expr, steps: Expr
    ) -> list[Expr]:
        tile = Tile(self.program, self.dot, len(rows))
        with self.program.loop("step", cast("int64", as_expr(steps))) as step:
            values = [load(inputs, row + step * stride, 2) for row in rows]
            tile.add_products(values, panel, start + step * 2 * self.width)
        return [join(row, self.width) for row in tile.sums]


def _bits(x: Expr) -> Expr:
    return tirx.reinterpret(vector_type("int32", lanes_of(x)), x)


def _rounded(x: Expr) -> Expr:
    """An int32 whose lowest 16 bits are the nearest integer."""
    return _bits(x + ROUNDER)


def _paired(even: Expr, odd: Expr) -> Expr:
    """The lowest 16 bits of each, side by side in every lane."""
    lanes = lanes_of(even)
    return _as_pairs(even & number(2**16 - 1, lanes, "int32") | odd << number(16, lanes, "int32"))


def _as_pairs(words: Expr) -> Expr:
    return tirx.reinterpret(vector_type("int16", 2 * lanes_of(words)), words)
