"""Attention with 16-bit products, which x86 does twice as fast as float32 ones.

It serves a result that is rounded to 8 bits, beside which its error, some 60 dB down, is lost.
Keys are taken in blocks that stay in the L1 cache, and a block's weights are scaled by its own
largest, so that many small ones are not lost beside one large one.
"""

import math
from functools import partial

from tvm import tirx

from calib.backends.tvm.kernels.attention import AttentionWriter, finish_attention
from calib.backends.tvm.kernels.functions import (
    LOWEST,
    ROUNDER,
    exp_of_negative,
    number,
)
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, WIDE_DOTS, Dot, in_order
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
    load,
    splat,
    vector_type,
    zeros,
)
from calib.backends.tvm.kernels.spans import spans
from calib.backends.tvm.kernels.tiling import on_change
from calib.backends.tvm.kernels.wide_operands import (
    TOP_VALUE,
    WideOperands,
    as_pairs,
    bits_of,
    rounded,
)

_BLOCK_KEYS = 128
# `2 ** x` for `|x| <= 1/2`, within 1e-4 of its value.
_POWER_OF_TWO = (0.99992807, 0.69326099, 0.24261112, 0.05517167)
_NEGLIGIBLE = -20.0  # The weight of a score this far below the top rounds to 0.


def build_wide_attention(attention: Attention, target: str) -> Kernel:
    """Queries and keys must be contiguous along their depth, which must be even."""
    return finish_attention(_WideWriter(attention, WIDE_DOTS[target]), FLOAT_DOTS[target])


class _WideWriter(AttentionWriter):
    def __init__(self, attention: Attention, dot: Dot) -> None:
        super().__init__(attention, dot)
        self._block = ceil_div(_BLOCK_KEYS, 2 * dot.max_rows) * 2 * dot.max_rows
        # A block's sum of weights times values fits int32, with room for their rounding.
        self._top_weight = 0.99 * 2**31 / (self._block * TOP_VALUE)

    def declare_scratch(self) -> None:
        form, width, scratch = self.form, self.width, self.program.scratch
        self._latest = self.program.variable("latest", tirx.const(-1, "int32"))
        self._wide = WideOperands(self.program, form, self.tensors, self.dot)
        self._counts = scratch("counts", ceil_div(form.queries, width), "int32")
        self._scores = scratch("scores", self._block * width, "float32")
        self._weights = scratch("weights", self._block * width, "int16")
        self._factors = scratch("factors", 2 * width, "float32")
        self._mixed = scratch("mixed", width * self._wide.outputs, "float32")

    def attend(self, matrix: Expr, first: Expr, fresh: Expr) -> None:
        program, width = self.program, self.width
        with on_change(program, self._latest, matrix):
            self._pack_head()
        self.seen = program.let(load(self._counts, tirx.truncdiv(fresh, width)))
        self._wide.pack_queries(partial(self.place, first), self.scale)
        with program.loop("vector", self._wide.outputs) as vector:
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

    def _pack_head(self) -> None:
        """Count each chunk's keys. Padding after the last that is seen has no say in the scales."""
        program = self.program
        most = program.variable("most", zeros("int32", 1))
        with program.loop("chunk", ceil_div(self.form.queries, self.width)) as chunk:
            count = self.count_keys(self.chunk_start(chunk * self.width))
            program.store(self._counts, chunk, count)
            program.assign(most, tirx.max(load(most, 0), count))
        count = program.let(load(most, 0))
        self._wide.pack_keys(count)
        self._wide.pack_values(count)

    def _score_block(self, first: Expr, start: Expr, count: Expr) -> Expr:
        """Write the block's masked scores, and return each query's greatest."""
        program, width, rows, depth = self.program, self.width, self.dot.max_rows, self.form.depth
        top = program.variable("top", number(LOWEST, width))
        with program.loop("tile", ceil_div(count, rows)) as tile:
            key = program.let(start + tile * rows)
            places = [(cast("int64", key) + row) * depth for row in range(rows)]
            sums = self._multiply(self._wide.keys, places, 2, self._wide.query_panel, 0, depth // 2)
            for row, total in enumerate(sums):
                with program.when(tile * rows + row < count):
                    score = cast("float32", total) * load(self._wide.query_steps, 0, width)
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
            # Without the fence, TVM would cancel the rounder that is added and taken off.
            whole = program.let(in_order(gap * per_unit + ROUNDER))
            fraction = program.let(gap * per_unit + program.let(ROUNDER - whole))
            *terms, power = (number(self._top_weight * each, width) for each in _POWER_OF_TWO)
            for term in reversed(terms):
                power = power * fraction + term
            bits = bits_of(power) + (bits_of(whole) << number(23, width, "int32"))
            return tirx.reinterpret(vector_type("float32", width), bits)

        # Rounding the running total, and not each weight, keeps the share of those under a step.
        total = program.variable("total", zeros("float32", width))
        steps = program.variable("steps", bits_of(number(ROUNDER, width)))

        def level(key: Expr) -> Expr:
            before = program.let(load(steps, 0))
            program.assign(total, load(total, 0) + program.let(weight(key)))
            program.assign(steps, rounded(load(total, 0)))
            return program.let(load(steps, 0) - before)

        with program.loop("pair", ceil_div(count, 2)) as pair:
            both = level(2 * pair) | level(2 * pair + 1) << number(16, width, "int32")
            program.store(self._weights, 2 * pair * width, as_pairs(both))
        return program.let(
            tirx.reinterpret(vector_type("float32", width), load(steps, 0)) - ROUNDER
        )

    def _mix_block(self, first: Expr, fresh: Expr, start: Expr, count: Expr) -> None:
        program, width = self.program, self.width
        steps = program.let(ceil_div(count, 2))
        for queries, panel in self.output_tiles(first, fresh, width // 4):
            places = [cast("int64", query) * 2 for query in queries]
            values = cast("int64", (panel * self._wide.pairs * 2 + start) * width)
            sums = self._multiply(
                self._weights, places, 2 * width, self._wide.values, values, steps
            )
            for query, total in zip(queries, sums, strict=True):
                old, new = (splat(load(self._factors, at + query), width) for at in (0, width))
                at = query * self._wide.outputs + panel * width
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
                mixed = load(self._mixed, query * self._wide.outputs + at, lanes)
                centre = load(self._wide.value_centres, at, lanes) * splat(whole, lanes)
                real = mixed * load(self._wide.value_steps, at, lanes) + centre
                self.tensors.write(first + query, at, real * splat(share, lanes))

    def _multiply(
        self, inputs: Buffer, rows: list[Expr], stride: int, panel: Buffer, start: Expr, steps: Expr
    ) -> list[Expr]:
        tile = Tile(self.program, self.dot, len(rows))
        with self.program.loop("step", cast("int64", as_expr(steps))) as step:
            values = [load(inputs, row + step * stride, 2) for row in rows]
            tile.add_products(values, panel, start + step * 2 * self.width)
        return [join(row, self.width) for row in tile.sums]
