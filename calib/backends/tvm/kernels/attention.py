"""`softmax(scale * queries @ keys + mask) @ values` in float32, without storing the scores.

A task takes as many queries as two vectors have lanes. With a lane for each query, the softmax
needs no reduction across lanes, and any number of keys fills whole vectors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import exp_of_negative, number
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.panels import used_lanes
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    ceil_div,
    join,
    load,
    pick,
    splat,
    zeros,
)
from calib.signature import Shape

_LOWEST = float(np.finfo(np.float32).min)


class Layout(NamedTuple):
    """A stack of matrices in memory. An axis that is broadcast has a stride of 0."""

    size: int
    strides: Shape


@dataclass(frozen=True)
class Attention:
    stack: Shape  # The axes before the matrices: samples and heads.
    queries: int
    keys: int
    depth: int  # Of a query or key.
    outputs: int  # Of a value.
    scale: float
    query_layout: Layout  # [query, depth]
    key_layout: Layout  # [depth, key]
    value_layout: Layout  # [key, output], with adjoining outputs.
    output_layout: Layout  # [query, output], likewise.
    mask_layout: Layout | None  # [query, key], with adjoining or broadcast queries.


def build_attention(attention: Attention, dot: Dot) -> Kernel:
    """Called as `function(scale, queries, keys, values, [mask,] output)`, on flat tensors."""
    return AttentionWriter(attention, dot).build()


class _Matrices:
    """A parameter of the kernel, and where the current task's matrix lies in it."""

    def __init__(self, program: Program, name: str, layout: Layout, dtype: str = "float32") -> None:
        self._buffer = program.parameter(name, [layout.size], dtype)
        *self._stack, self.down, self._across = layout.strides
        self._program, self._start = program, 0

    def select(self, index: list[Expr]) -> None:
        steps = (i * stride for i, stride in zip(index, self._stack, strict=True))
        self._start = self._program.let(sum(steps, tirx.const(0, "int32")))

    def load(self, row: Expr, column: Expr, lanes: int = 1) -> Expr:
        return load(self._buffer, self._offset(row, column), lanes)

    def store(self, row: Expr, column: Expr, value: Expr) -> None:
        self._program.store(self._buffer, self._offset(row, column), value)

    def _offset(self, row: Expr, column: Expr) -> Expr:
        return self._start + row * self.down + column * self._across


class AttentionWriter:
    """Writes the kernel. A subclass may replace the two matrix products."""

    element = "float32"  # Of queries, keys and values.

    def __init__(self, attention: Attention, dot: Dot) -> None:
        self.form, self.dot, self.width = attention, dot, dot.width
        self.used = min(attention.queries, dot.width)
        self.program = program = Program()
        self.declare_constants()
        self.queries = _Matrices(program, "queries", attention.query_layout, self.element)
        self.keys = _Matrices(program, "keys", attention.key_layout, self.element)
        self.values = _Matrices(program, "values", attention.value_layout, self.element)
        masking = attention.mask_layout
        self.mask = None if masking is None else _Matrices(program, "mask", masking)
        self.output = _Matrices(program, "output", attention.output_layout)

    def build(self) -> Kernel:
        program, form, width = self.program, self.form, self.width
        chunks = ceil_div(form.queries, width)
        with program.threads(math.prod(form.stack) * chunks) as share:
            self.declare_scratch()
            # A row for each key, and a last one for what normalises them.
            weights = program.scratch("weights", (form.keys + 1) * width, "float32")
            with share as task:
                index = [
                    task // (chunks * math.prod(form.stack[axis + 1 :])) % extent
                    for axis, extent in enumerate(form.stack)
                ]
                for matrices in (self.queries, self.keys, self.values, self.mask, self.output):
                    if matrices is not None:
                        matrices.select(index)
                # The last chunk steps back rather than overhang.
                fresh = program.let(task % chunks * width)
                first = program.let(tirx.min(fresh, form.queries - self.used))
                self.prepare(task // chunks, first)
                self._exponentiate(weights, self._score(first, weights))
                self.mix(first, fresh, weights)
        return program.finish()

    def declare_constants(self) -> None:
        self.scale = load(self.program.constant("scale", np.array([self.form.scale], "float32")), 0)

    def declare_scratch(self) -> None:
        self.query_panel = self.program.scratch("panel", self.form.depth * self.width, "float32")

    def prepare(self, matrix: Expr, first: Expr) -> None:
        """Lay out what the products need, for this matrix of the stack and chunk of queries."""
        program, width = self.program, self.width
        scale = program.let(splat(self.scale, width))
        with program.loop("step", self.form.depth) as step:
            lanes = [self.queries.load(first + min(i, self.used - 1), step) for i in range(width)]
            program.store(self.query_panel, step * width, join(lanes, width) * scale)

    def scores(self, key: Expr, rows: int) -> list[Expr]:
        """The scaled scores of the chunk's queries, for each of `rows` keys."""
        program, width = self.program, self.width
        sums = [program.variable("sum", zeros("float32", width)) for _ in range(rows)]
        with program.loop("step", self.form.depth) as step:
            lanes = program.let(load(self.query_panel, step * width, width))
            for row, total in enumerate(sums):
                factor = self.keys.load(step, key + row)
                program.assign(total, self.dot.step(load(total, 0), factor, lanes))
        return [load(total, 0) for total in sums]

    def mix(self, first: Expr, fresh: Expr, weights: Buffer) -> None:
        """Write the outputs of the chunk's queries from `fresh` on."""
        program, form, width = self.program, self.form, self.width
        rows = min(width // 4, self.used)
        for query, panel in self.output_tiles(first, fresh, rows):
            for lanes in used_lanes(program, panel, form.outputs, width):
                sums = [program.variable("sum", zeros("float32", lanes)) for _ in range(rows)]
                with program.loop("key", form.keys) as key:
                    values = program.let(self.values.load(key, panel * width, lanes))
                    for row, total in enumerate(sums):
                        weight = load(weights, key * width + query + row)
                        program.assign(total, self.dot.step(load(total, 0), weight, values))
                for row, total in enumerate(sums):
                    share = splat(load(weights, form.keys * width + query + row), lanes)
                    self.output.store(first + query + row, panel * width, load(total, 0) * share)

    def output_tiles(self, first: Expr, fresh: Expr, rows: int) -> Iterator[tuple[Expr, Expr]]:
        """Emit the loop's body for each tile: its first query in the chunk, and its panel."""
        program = self.program
        with program.loop("tile", ceil_div(self.used, rows)) as tile:
            query = program.let(tirx.min(tile * rows, self.used - rows))
            with (
                program.when(first + query + rows > fresh),
                program.loop("panel", ceil_div(self.form.outputs, self.width)) as panel,
            ):
                yield query, panel

    def _score(self, first: Expr, scores: Buffer) -> Expr:
        """Write the masked scores, and return each query's greatest."""
        program, form, width = self.program, self.form, self.width
        rows = min(self.dot.max_rows, form.keys)
        top = program.variable("top", number(-math.inf, width))
        with program.loop("tile", ceil_div(form.keys, rows)) as tile:
            key = program.let(tirx.min(tile * rows, form.keys - rows))
            for row, product in enumerate(self.scores(key, rows)):
                score = program.let(self._masked(product, first, key + row))
                program.store(scores, (key + row) * width, score)
                program.assign(top, tirx.Max(load(top, 0), score))
        return program.let(load(top, 0))

    def _masked(self, scores: Expr, first: Expr, key: Expr) -> Expr:
        if self.mask is None:
            return scores
        lanes = self.used if self.mask.down else 1
        order = [min(lane, lanes - 1) for lane in range(self.width)]
        return scores + pick([self.program.let(self.mask.load(first, key, lanes))], order)

    def _exponentiate(self, weights: Buffer, top: Expr) -> None:
        program, width = self.program, self.width
        level = program.let(tirx.Max(top, number(_LOWEST, width)))
        total = program.variable("total", zeros("float32", width))
        with program.loop("key", self.form.keys) as key:
            weight = exp_of_negative(program, load(weights, key * width, width) - level)
            program.store(weights, key * width, weight)
            program.assign(total, load(total, 0) + weight)
        # A query for which every key is masked out gives zeros.
        share = tirx.Select(top < level, number(0, width), number(1, width) / load(total, 0))
        program.store(weights, self.form.keys * width, share)
