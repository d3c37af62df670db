"""Attention's queries, keys and values as 16-bit integers, with scales that are found at run time.

Each channel of a head's keys and values is centred and scaled, and each query is scaled.
"""

import math
from collections.abc import Callable, Iterator

from tvm import tirx

from calib.backends.tvm.kernels.functions import (
    ROUNDER,
    across_lanes,
    number,
)
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.matrices import Attention, Operands
from calib.backends.tvm.kernels.program import (
    Expr,
    Program,
    cast,
    ceil_div,
    join,
    lanes_of,
    load,
    splat,
    vector_type,
)
from calib.backends.tvm.kernels.spans import filled, spans

TOP_VALUE = 2100
_TINY = 1e-30  # Keeps a scale from being 0.


class WideOperands:
    """A thread's copy of one head's keys and values, and of one chunk of its queries."""

    def __init__(self, program: Program, form: Attention, tensors: Operands, dot: Dot) -> None:
        self._program, self._form, self._tensors, self._width = program, form, tensors, dot.width
        # For queries too. A whole sum of such products fits int32.
        self._top_key = min(math.isqrt((2**31 - 1) // form.depth), 2**15) - 2
        self.pairs = ceil_div(form.keys, 2)
        self.outputs = ceil_div(form.outputs, dot.width) * dot.width
        scratch = program.scratch
        # [key, depth], with room for a last tile that overhangs.
        self.keys = scratch("key_rows", (form.keys + dot.max_rows) * form.depth, "int16")
        self._key_steps = scratch("key_steps", form.depth, "float32")
        # [panel, pair of keys, output, key]
        self.values = scratch("value_panels", self.pairs * 2 * self.outputs, "int16")
        self.value_steps = scratch("value_steps", self.outputs, "float32")
        self.value_centres = scratch("value_centres", self.outputs, "float32")
        self._query_rows = scratch("query_rows", dot.width * form.depth, "int16")
        # [pair of channels, query, channel]
        self.query_panel = scratch("query_panel", dot.width * form.depth, "int16")
        self.query_steps = scratch("query_steps", dot.width, "float32")

    def _range(self, read: Callable[[Expr], Expr], count: Expr, top: int) -> tuple[Expr, Expr]:
        """For each lane, the middle of what the keys give, and the step that fits it into ±top."""
        program = self._program
        low, high = (program.variable(name, read(0)) for name in ("low", "high"))
        with program.loop("key", count) as key:
            x = program.let(read(key))
            program.assign(low, tirx.Min(load(low, 0), x))
            program.assign(high, tirx.Max(load(high, 0), x))
        centre = program.let((load(low, 0) + load(high, 0)) * 0.5)
        reach = tirx.Max(load(high, 0) - centre, centre - load(low, 0))
        return centre, program.let(reach * (1 / top) + _TINY)

    def pack_keys(self, count: Expr) -> None:
        """Centring them moves all of a query's scores alike, which the softmax ignores."""
        program, form = self._program, self._form
        for at, lanes in spans(program, form.depth, 2 * self._width):

            def read(key: Expr, at: Expr = at, lanes: int = lanes) -> Expr:
                return self._tensors.keys.load(at, key, lanes)

            centre, step = self._range(read, count, self._top_key)
            program.store(self._key_steps, at, step)
            gain = program.let(number(1, lanes) / step)
            with program.loop("key", count) as key:
                levels = cast("int16", rounded((read(key) - centre) * gain))
                program.store(self.keys, key * form.depth + at, levels)

    def pack_values(self, count: Expr) -> None:
        program, width = self._program, self._width
        for at, lanes in spans(program, self._form.outputs, width):

            def read(key: Expr, at: Expr = at, lanes: int = lanes) -> Expr:
                return filled(program.let(self._tensors.values.load(key, at, lanes)), width)

            centre, step = self._range(read, count, TOP_VALUE)
            program.store(self.value_centres, at, centre)
            program.store(self.value_steps, at, step)
            gain = program.let(number(1, width) / step)
            with program.loop("pair", ceil_div(count, 2)) as pair:
                keys = (2 * pair, tirx.min(2 * pair + 1, count - 1))
                both = _paired(*(rounded((read(key) - centre) * gain) for key in keys))
                program.store(self.values, (at * self.pairs + pair * width) * 2, both)

    def pack_queries(self, query_in: Callable[[Expr], Expr], scale: Expr) -> None:
        """Pack the query of each lane, times the steps of the keys' channels."""
        program, depth, width = self._program, self._form.depth, self._width
        with program.loop("lane", width) as lane:
            query = program.let(query_in(lane))

            def parts() -> Iterator[tuple[Expr, Expr]]:
                for at, lanes in spans(program, depth, width):
                    x = self._tensors.queries.load(query, at, lanes)
                    yield at, program.let(x * load(self._key_steps, at, lanes))

            peaks = program.variable("peaks", number(_TINY, width))
            for _, x in parts():
                program.assign(peaks, tirx.Max(load(peaks, 0), filled(tirx.abs(x), width)))
            peak = across_lanes(program, tirx.Max, load(peaks, 0))
            program.store(self.query_steps, lane, peak * scale * (1 / self._top_key))
            gain = program.let(self._top_key / peak)
            for at, x in parts():
                levels = cast("int16", rounded(x * splat(gain, lanes_of(x))))
                program.store(self._query_rows, lane * depth + at, levels)
        with program.loop("step", depth // 2) as step:
            pairs = (load(self._query_rows, lane * depth + 2 * step, 2) for lane in range(width))
            words = join([tirx.reinterpret("int32", pair) for pair in pairs], width)
            program.store(self.query_panel, 2 * step * width, as_pairs(words))


def bits_of(x: Expr) -> Expr:
    return tirx.reinterpret(vector_type("int32", lanes_of(x)), x)


def rounded(x: Expr) -> Expr:
    """An int32 whose lowest 16 bits are the nearest integer."""
    return bits_of(x + ROUNDER)


def _paired(even: Expr, odd: Expr) -> Expr:
    """The lowest 16 bits of each, side by side in every lane."""
    lanes = lanes_of(even)
    return as_pairs(even & number(2**16 - 1, lanes, "int32") | odd << number(16, lanes, "int32"))


def as_pairs(words: Expr) -> Expr:
    return tirx.reinterpret(vector_type("int16", 2 * lanes_of(words)), words)
