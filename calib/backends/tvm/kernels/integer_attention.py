"""Attention whose two matrix products are in 8 bits. The softmax stays in float32.

Dot-product instructions need one signed operand, so queries and values are shifted down by 128.
Zero-points are then corrected for with sums of the operands.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.attention import AttentionWriter
from calib.backends.tvm.kernels.functions import ROUNDER, number
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.matrices import Attention
from calib.backends.tvm.kernels.panels import Sums, Tile, used_lanes
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    as_expr,
    cast,
    ceil_div,
    join,
    lanes_of,
    load,
    pick,
    splat,
    vector_type,
    zeros,
)
from calib.backends.tvm.kernels.tiling import on_change
from calib.formats import Encoding

_MIDDLE = 128
_MOST_ROWS = 4  # Rows of an output tile. This divides a chunk, and fits every target's registers.


class Grids(NamedTuple):
    queries: Encoding
    keys: Encoding
    weights: Encoding  # The softmax's result.
    values: Encoding


def build_integer_attention(attention: Attention, grids: Grids, dot: Dot) -> Kernel:
    """The INT8 attention kernel. Depth must be contiguous, and a multiple of `dot.depth`."""
    writer = _IntegerWriter(attention, grids, dot)
    writer.write()
    return writer.program.finish()


class _IntegerWriter(AttentionWriter):
    element = "uint8"

    def __init__(self, attention: Attention, grids: Grids, dot: Dot) -> None:
        self.grids = grids
        self.steps = ceil_div(attention.keys, dot.depth)
        self.panels = ceil_div(attention.outputs, dot.width)
        super().__init__(attention, dot)

    def declare_constants(self) -> None:
        def scalar(name: str, value: float, dtype: str) -> Expr:
            return load(self.program.constant(name, np.array([value], dtype)), 0)

        queries, keys, weights, values = self.grids
        self.scale = scalar("scale", self.form.scale * queries.scale * keys.scale, "float32")
        self.weight_gain = scalar("weight_gain", 1 / weights.scale, "float32")
        self.output_scale = scalar("output_scale", weights.scale * values.scale, "float32")
        self.weight_zero = scalar("weight_zero", weights.zero_point, "int32")
        self.query_shift = scalar("query_shift", _MIDDLE - queries.zero_point, "int32")
        self.value_shift = scalar("value_shift", _MIDDLE - values.zero_point, "int32")

    def declare_scratch(self) -> None:
        super().declare_scratch()
        form, dot, scratch = self.form, self.dot, self.program.scratch
        panel = self.steps * dot.depth * dot.width
        self.latest = self.program.variable("latest", tirx.const(-1, "int32"))
        self.key_rows = scratch("key_rows", form.keys * form.depth, dot.input_type)
        self.value_panels = scratch("value_panels", self.panels * panel, dot.weight_type)
        self.levels = scratch("levels", panel, dot.input_type)
        self.key_offsets = scratch("key_offsets", form.keys, "int32")
        self.query_offsets = scratch("query_offsets", dot.width, "int32")
        self.value_offsets = scratch("value_offsets", self.panels * dot.width, "int32")

    def count_keys(self, first: Expr) -> Expr:
        """All the keys, since the packed values are shared by every chunk."""
        return as_expr(self.form.keys)

    def prepare(self, matrix: Expr, first: Expr) -> None:
        program, dot = self.program, self.dot
        with on_change(program, self.latest, matrix):
            self._copy_keys()
            self._pack_values()
        with (
            program.loop("lane", dot.width) as lane,
            program.loop("step", self.form.depth // dot.depth) as step,
        ):
            query = self.place(first, lane)
            part = _centred(self.tensors.queries.load(query, step * dot.depth, dot.depth))
            at = (step * dot.width + lane) * dot.depth
            program.store(self.query_panel, at, cast(dot.weight_type, part))

    def scores(self, keys: list[Expr]) -> list[Expr]:
        """The scores for these keys, off by a constant per query, which the softmax ignores."""
        depth, width = self.form.depth, self.width
        starts = [cast("int64", key) * depth for key in keys]
        steps = depth // self.dot.depth
        sums = self._multiply(self.key_rows, starts, self.dot.depth, self.query_panel, 0, steps)
        offsets = (splat(load(self.key_offsets, key), width) for key in keys)
        exact = (join(row, width) + offset for row, offset in zip(sums, offsets, strict=True))
        return [cast("float32", each) * splat(self.scale, width) for each in exact]

    def mix(self, first: Expr, fresh: Expr, weights: Buffer) -> None:
        program, dot, width = self.program, self.dot, self.width
        self._round(weights)
        rows, stride = min(width // 4, _MOST_ROWS), width * dot.depth
        for queries, panel in self.output_tiles(first, fresh, rows):
            starts = [query * dot.depth for query in queries]
            start = panel * self.steps * stride
            sums = self._multiply(self.levels, starts, stride, self.value_panels, start, self.steps)
            for lanes in used_lanes(program, panel, self.form.outputs, width):
                for query, vectors in zip(queries, sums, strict=True):
                    total = join(vectors, lanes) + load(self.value_offsets, panel * width, lanes)
                    total += splat(load(self.query_offsets, query), lanes)
                    result = cast("float32", total) * splat(self.output_scale, lanes)
                    self.tensors.write(self.place(first, query), panel * width, result)

    def _multiply(
        self,
        inputs: Buffer,
        rows: list[Expr],
        stride: int,
        panels: Buffer,
        start: Expr,
        steps: Expr,
    ) -> Sums:
        dot, tile = self.dot, Tile(self.program, self.dot, len(rows))
        with self.program.loop("step", steps) as step:
            values = [load(inputs, row + step * stride, dot.depth) for row in rows]
            tile.add_products(values, panels, start + step * dot.width * dot.depth)
        return tile.sums

    def _copy_keys(self) -> None:
        program, form = self.program, self.form
        with program.loop("key", form.keys) as key:
            total = program.variable("total", zeros("int32", 1))
            with program.loop("step", form.depth) as step:
                level = program.let(self.tensors.keys.load(step, key))
                at = key * form.depth + step
                program.store(self.key_rows, at, cast(self.dot.input_type, level))
                program.assign(total, load(total, 0) + cast("int32", level))
            program.store(self.key_offsets, key, load(total, 0) * self.query_shift)

    def _pack_values(self) -> None:
        program, dot, width = self.program, self.dot, self.width
        shift = splat(dot.input_offset - self.weight_zero, width)
        with program.loop("panel", self.panels) as panel:
            for lanes in used_lanes(program, panel, self.form.outputs, width):

                def row(key: Expr, lanes: int = lanes) -> Expr:
                    part = program.let(
                        _centred(self.tensors.values.load(key, panel * width, lanes))
                    )
                    return pick([part], [min(lane, lanes - 1) for lane in range(width)])

                start = panel * self.steps * width * dot.depth
                total = self._interleave(row, self.value_panels, start, dot.weight_type)
                program.store(self.value_offsets, panel * width, total * shift)

    def _round(self, weights: Buffer) -> None:
        program, keys, width = self.program, self.form.keys, self.width
        gain = program.let(load(weights, keys * width, width) * splat(self.weight_gain, width))
        zero = program.let(splat(self.weight_zero, width))
        most = program.let(cast("float32", number(255, width, "int32") - zero))

        def row(key: Expr) -> Expr:
            level = tirx.Min(most, load(weights, key * width, width) * gain) + ROUNDER
            bits = tirx.reinterpret(vector_type("int32", width), level)
            return (bits & number(255, width, "int32")) + zero

        total = self._interleave(row, self.levels, 0, self.dot.input_type)
        total -= zero * splat(as_expr(keys), width)
        program.store(self.query_offsets, 0, total * splat(self.value_shift, width))

    def _interleave(self, row: Callable[[Expr], Expr], to: Buffer, start: Expr, dtype: str) -> Expr:
        """Store each key's row so that a lane holds one step's keys, and return the rows' sum."""
        program, depth, width = self.program, self.dot.depth, self.width
        total = program.variable("total", zeros("int32", width))
        count, nothing = as_expr(self.form.keys), zeros("int32", width)
        with program.loop("step", self.steps) as step:
            keys = [step * depth + each for each in range(depth)]
            read = [row(tirx.min(key, count - 1)) for key in keys]
            pairs = zip(keys, read, strict=True)
            rows = [program.let(tirx.Select(key < count, each, nothing)) for key, each in pairs]
            program.assign(total, sum(rows, load(total, 0)))
            program.store(to, start + step * width * depth, _side_by_side(rows, depth, dtype))
        return load(total, 0)


def _side_by_side(rows: list[Expr], depth: int, dtype: str) -> Expr:
    """Each 32-bit lane holds that lane of every row, narrowed."""
    if depth == 1:
        return cast(dtype, rows[0])
    lanes, bits = lanes_of(rows[0]), 32 // depth
    word = zeros("int32", lanes)
    for index, row in enumerate(rows):
        word |= (row & number(2**bits - 1, lanes, "int32")) << number(bits * index, lanes, "int32")
    return tirx.reinterpret(vector_type(dtype, lanes * depth), word)


def _centred(levels: Expr) -> Expr:
    return cast("int32", levels) - number(_MIDDLE, lanes_of(levels), "int32")
