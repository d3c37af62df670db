"""`softmax(scale * queries @ keys + mask) @ values` in float32, without storing the scores.

A task takes as many queries as two vectors have lanes. With a lane for each query, the softmax
needs no reduction across lanes, and any number of keys fills whole vectors. A few queries would
leave most lanes idle, so they go to `one_query`.
"""

import math
from collections.abc import Iterator

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import LOWEST, across_lanes, exp_of_negative, number
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.matrices import Attention, Operands
from calib.backends.tvm.kernels.one_query import FEW_QUERIES, attend_one_by_one
from calib.backends.tvm.kernels.panels import used_lanes
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    as_expr,
    ceil_div,
    join,
    load,
    splat,
    zeros,
)
from calib.backends.tvm.sizes import Size

BLOTS_OUT = -1e30  # Adding less than this to a score is the same as replacing the score.


def build_attention(attention: Attention, dot: Dot) -> Kernel:
    """Called as `function(scale, queries, keys, values, [mask,] output)`, on flat tensors."""
    return finish_attention(AttentionWriter(attention, dot), dot)


def finish_attention(writer: "AttentionWriter", dot: Dot) -> Kernel:
    """The writer's kernel, except that a few queries are taken one by one, with a float `dot`."""
    program, attention, queries = writer.program, writer.form, writer.form.queries

    def one_by_one() -> None:
        attend_one_by_one(program, attention, writer.tensors, writer.scale, dot)

    adjoins = attention.query_layout.strides[-1] == attention.key_layout.strides[-2] == 1
    if not may_have_few(queries) or not adjoins:
        writer.write()
    elif isinstance(queries, int):
        one_by_one()
    else:
        with program.when(as_expr(queries) <= FEW_QUERIES):
            one_by_one()
        with program.otherwise():
            writer.write()
    return program.finish()


def may_have_few(queries: Size) -> bool:
    """Whether the few-query kernel may run, which needs queries and keys contiguous in depth."""
    return not isinstance(queries, int) or queries <= FEW_QUERIES


class AttentionWriter:
    """Writes the kernel. A subclass may replace the two matrix products."""

    element = "float32"  # Of queries, keys and values.

    def __init__(self, attention: Attention, dot: Dot) -> None:
        self.form, self.dot, self.width = attention, dot, dot.width
        self.used = tirx.min(as_expr(attention.queries), dot.width)
        self.program = Program()
        self.declare_constants()
        self.tensors = Operands(self.program, attention, self.element)

    def write(self) -> None:
        program, form, width = self.program, self.form, self.width
        chunks = ceil_div(form.queries, width)
        with program.threads(math.prod(form.stack) * chunks) as share:
            self.declare_scratch()
            with share as task:
                matrix = program.let(tirx.truncdiv(task, as_expr(chunks)))
                self.tensors.select(matrix)
                fresh = program.let((task - matrix * chunks) * width)
                self.attend(matrix, self.chunk_start(fresh), fresh)

    def chunk_start(self, fresh: Expr) -> Expr:
        """The last chunk overlaps the one before, instead of running past the end."""
        return self.program.let(tirx.min(fresh, as_expr(self.form.queries) - self.used))

    def attend(self, matrix: Expr, first: Expr, fresh: Expr) -> None:
        """One task: the chunk of queries from `first` on, of which those from `fresh` are new."""
        self.seen = self.count_keys(first)
        self.prepare(matrix, first)
        self._exponentiate(self._weights, self._score(first, self._weights))
        self.mix(first, fresh, self._weights)

    def declare_constants(self) -> None:
        self.scale = load(self.program.constant("scale", np.array([self.form.scale], "float32")), 0)

    def declare_scratch(self) -> None:
        form, width, scratch = self.form, self.width, self.program.scratch
        self.query_panel = scratch("panel", form.depth * width, self.dot.weight_type)
        # A row for each key, and a last one for what normalises them.
        self._weights = scratch("weights", (form.keys + 1) * width, "float32")

    def count_keys(self, first: Expr) -> Expr:
        """How many keys to process: up to the last that any query sees, or all if one sees none."""
        program, width, keys = self.program, self.width, as_expr(self.form.keys)
        if self.tensors.mask is None:
            return keys
        ends = program.variable("ends", zeros("int32", width))
        with program.loop("key", keys) as key:
            is_hidden = self.mask(first, key) < number(BLOTS_OUT, width)
            program.assign(ends, tirx.Select(is_hidden, load(ends, 0), splat(key + 1, width)))
        least, most = (across_lanes(program, each, load(ends, 0)) for each in (tirx.Min, tirx.Max))
        return program.let(tirx.Select(least > 0, most, keys))

    def prepare(self, matrix: Expr, first: Expr) -> None:
        """Lay out what the products need, for this matrix of the stack and chunk of queries."""
        program, width = self.program, self.width
        scale = program.let(splat(self.scale, width))
        with program.loop("step", self.form.depth) as step:
            lanes = [self.tensors.queries.load(query, step) for query in self._chunk(first)]
            program.store(self.query_panel, step * width, join(lanes, width) * scale)

    def scores(self, keys: list[Expr]) -> list[Expr]:
        """The scaled scores of the chunk's queries, for each of these keys."""
        program, width = self.program, self.width
        sums = [program.variable("sum", zeros("float32", width)) for _ in keys]
        with program.loop("step", self.form.depth) as step:
            lanes = program.let(load(self.query_panel, step * width, width))
            for key, total in zip(keys, sums, strict=True):
                factor = self.tensors.keys.load(step, key)
                program.assign(total, self.dot.step(load(total, 0), factor, lanes))
        return [load(total, 0) for total in sums]

    def mix(self, first: Expr, fresh: Expr, weights: Buffer) -> None:
        """Write the outputs of the chunk's queries from `fresh` on."""
        program, form, width = self.program, self.form, self.width
        for queries, panel in self.output_tiles(first, fresh, width // 4):
            for lanes in used_lanes(program, panel, form.outputs, width):
                sums = [program.variable("sum", zeros("float32", lanes)) for _ in queries]
                with program.loop("key", self.seen) as key:
                    values = program.let(self.tensors.values.load(key, panel * width, lanes))
                    for query, total in zip(queries, sums, strict=True):
                        weight = load(weights, key * width + query)
                        program.assign(total, self.dot.step(load(total, 0), weight, values))
                for query, total in zip(queries, sums, strict=True):
                    share = splat(load(weights, self.seen * width + query), lanes)
                    self.tensors.write(
                        self.place(first, query), panel * width, load(total, 0) * share
                    )

    def output_tiles(
        self, first: Expr, fresh: Expr, rows: int
    ) -> Iterator[tuple[list[Expr], Expr]]:
        """Emit the loop's body for each tile: its queries in the chunk, and its panel.

        Lanes past the last query repeat it, so a tile may overhang, and `place` finds its rows.
        """
        program = self.program
        with (
            program.loop("tile", ceil_div(self.used, rows)) as tile,
            program.when(first + (tile + 1) * rows > fresh),
            program.loop("panel", ceil_div(self.form.outputs, self.width)) as panel,
        ):
            yield [tile * rows + row for row in range(rows)], panel

    def place(self, first: Expr, lane: Expr) -> Expr:
        """The query in this lane of the chunk."""
        return first + tirx.min(lane, self.used - 1)

    def _chunk(self, first: Expr) -> list[Expr]:
        return [self.place(first, lane) for lane in range(self.width)]

    def _score(self, first: Expr, scores: Buffer) -> Expr:
        """Write the masked scores, and return each query's greatest."""
        program, width, rows = self.program, self.width, self.dot.max_rows
        top = program.variable("top", number(-math.inf, width))
        with program.loop("tile", ceil_div(self.seen, rows)) as tile:
            keys = [program.let(tirx.min(tile * rows + row, self.seen - 1)) for row in range(rows)]
            for key, product in zip(keys, self.scores(keys), strict=True):
                is_masked = self.tensors.mask is not None
                score = program.let(product + self.mask(first, key) if is_masked else product)
                program.store(scores, key * width, score)
                program.assign(top, tirx.Max(load(top, 0), score))
        return program.let(load(top, 0))

    def mask(self, first: Expr, key: Expr) -> Expr:
        """What is added to the chunk's scores for this key."""
        mask, width, queries = self.tensors.mask, self.width, self.form.queries
        assert mask is not None
        if mask.down == 0:
            return splat(mask.load(first, key), width)
        scattered = join([mask.load(query, key) for query in self._chunk(first)], width)
        return tirx.if_then_else(as_expr(queries) < width, scattered, mask.load(first, key, width))

    def _exponentiate(self, weights: Buffer, top: Expr) -> None:
        program, width = self.program, self.width
        level = program.let(tirx.Max(top, number(LOWEST, width)))
        total = program.variable("total", zeros("float32", width))
        with program.loop("key", self.seen) as key:
            weight = exp_of_negative(program, load(weights, key * width, width) - level)
            program.store(weights, key * width, weight)
            program.assign(total, load(total, 0) + weight)
        # A query for which every key is masked out gives zeros.
        share = tirx.Select(top < level, number(0, width), number(1, width) / load(total, 0))
        program.store(weights, self.seen * width, share)
