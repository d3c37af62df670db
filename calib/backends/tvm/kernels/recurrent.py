"""The steps of an LSTM, GRU or RNN, for any length and batch.

The input's product for all steps is done before, by a dense layer. A task takes a few sequences
through all steps of one direction, so threads never wait for one another.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np
from tvm import tirx

from calib.backends.rewrites.rounded_state import LARGEST_LEVEL, SMALLEST_PEAK
from calib.backends.tvm.kernels.functions import ROUNDER, across_lanes, number
from calib.backends.tvm.kernels.gates import Units
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, INTEGER_DOTS, W8_DOTS, Dot
from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.panels import Lookahead, PlainPanels, TileRows
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    as_expr,
    cast,
    ceil_div,
    load,
    pick,
    splat,
    vector_type,
    zeros,
)
from calib.backends.tvm.kernels.rows import spans
from calib.backends.tvm.sizes import Sizes

_ZERO_POINT = 128  # For the quantized hidden state.
_MOST_ROWS = 4  # Sequences that share each weight as it is loaded.
_OVERHANG = 32  # The last panel of a gate reads and writes up to so many values past its end.


@dataclass(frozen=True)
class Steps:
    """All that the kernel's code depends on."""

    operator: str
    kind: str  # "int8", "w8" or "float32".
    width: int
    gates: int
    backwards: list[bool]  # For each direction.
    resets_last: bool  # A GRU's `linear_before_reset`.

    @staticmethod
    def read(text: str) -> "Steps":
        return Steps(**json.loads(text))

    @property
    def text(self) -> str:
        return json.dumps(asdict(self))

    @property
    def states(self) -> int:
        return 2 if self.operator == "LSTM" else 1

    def dot(self, instructions: str) -> Dot:
        """The instruction to use. Weights are reused little, so integers stay bytes in memory."""
        if self.kind == "int8":
            return replace(INTEGER_DOTS[instructions], keeps_bytes=True)
        return (W8_DOTS if self.kind == "w8" else FLOAT_DOTS)[instructions]


def channel_table(weights: np.ndarray, scales: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """The kernel's `channels`: each output's scale, bias and sum of weights."""
    columns = [scales, bias, weights.sum(axis=-1, dtype=np.float64)]
    return np.pad(np.reshape(columns, (3, -1)), [(0, 0), (0, _OVERHANG)]).astype(np.float32)


def build_steps(steps: Steps, weights: np.ndarray, sizes: Sizes, instructions: str) -> Kernel:
    """The recurrent kernel, for `weights` of [direction and gate, output, input].

    `sizes` are the time and the batch. It is called as `function(driven, weights, channels,
    lengths, *first states, y, *last states)`, in ONNX's layouts. `driven` is the input's product,
    as [time, batch, direction and gate and output].
    """
    return _Writer(steps, PlainPanels(weights, steps.dot(instructions)), sizes).build()


class _Writer:
    def __init__(self, steps: Steps, panels: PlainPanels, sizes: Sizes) -> None:
        self.steps, self.panels, self.dot = steps, panels, panels.dot
        self.program = program = Program()
        (time, batch), ways, width = sizes, len(steps.backwards), steps.width
        self.time, self.batch, self.tiles = (
            as_expr(time),
            as_expr(batch),
            ceil_div(batch, _MOST_ROWS),
        )
        self.heights = list(range(1, _MOST_ROWS + 1))
        if isinstance(batch, int):
            self.heights = sorted({min(batch, _MOST_ROWS), (batch - 1) % _MOST_ROWS + 1})
        self.outputs = steps.gates * width  # Of one direction.
        shape, state = (time, batch, ways * self.outputs), (ways, batch, width)
        self.driven = program.parameter("driven", shape, "float32")
        panels.declare(program)
        self.channels = program.parameter("table", (3, shape[2] + _OVERHANG), "float32")
        self.lengths = program.parameter("lengths", (batch,), "int32")
        self.first = [program.parameter("first", state, "float32") for _ in range(steps.states)]
        self.y = program.parameter("y", (time, *state), "float32")
        self.last = [program.parameter("last", state, "float32") for _ in range(steps.states)]

    def build(self) -> Kernel:
        program, steps, ways = self.program, self.steps, len(self.steps.backwards)
        with program.loop("row", self.batch) as row:
            length = program.let(load(self.lengths, row))
            is_valid = tirx.all(length >= 0, length <= self.time)
            program.require(is_valid, f"the {steps.operator} got a length beyond its sequence")
        with program.threads(self.tiles * ways) as share:
            self._declare_scratch()
            with share as task:
                top = task // ways * _MOST_ROWS
                # Read from variables, or TVM would simplify their formulas anew in every index.
                self.way, self.top, self.count = (
                    program.let(load(program.variable("place", value), 0))
                    for value in (task % ways, top, tirx.min(self.batch - top, _MOST_ROWS))
                )
                self._run()
        return program.finish()

    def _declare_scratch(self) -> None:
        scratch, size = self.program.scratch, _MOST_ROWS * self.steps.width
        self.states = [scratch("state", size, "float32") for _ in range(self.steps.states)]
        self.reset = scratch("reset", size, "float32")
        self.factors = scratch("factors", _MOST_ROWS * self.panels.length, self.dot.input_type)
        self.scales = scratch("scales", _MOST_ROWS, "float32")
        self.stride = self.outputs + _OVERHANG
        self.sums = scratch("sums", _MOST_ROWS * self.stride, "float32")

    def _run(self) -> None:
        program, steps, width = self.program, self.steps, self.steps.width
        start = program.let((self.way * self.batch + self.top) * width)
        for first, state in zip(self.first, self.states, strict=True):
            self._copy(first, start, state, 0)
        is_backwards = self.way == 1 if steps.backwards[1:] else tirx.convert(steps.backwards[0])
        with program.loop("turn", self.time) as turn:
            now = program.let(tirx.Select(is_backwards, self.time - 1 - turn, turn))
            if steps.operator == "GRU" and not steps.resets_last:
                self._multiply(self.states[0], 0, 2)
                with program.loop("row", self.count) as row:
                    for units in self._units(now, row):
                        program.store(self.reset, units.place, units.reset_state())
                self._multiply(self.reset, 2, 1)
            else:
                self._multiply(self.states[0], 0, steps.gates)
            with program.loop("row", self.count) as row:
                self._advance(now, row, start + now * len(steps.backwards) * self.batch * width)
        for state, last in zip(self.states, self.last, strict=True):
            self._copy(state, 0, last, start)

    def _advance(self, now: Expr, row: Expr, output: Expr) -> None:
        """Emit one step of one sequence. One that has ended keeps its states, and outputs zeros."""
        program, width = self.program, self.steps.width
        with program.when(now < load(self.lengths, self.top + row)):
            for units in self._units(now, row):
                new = units.next_states(self.steps.operator, self.steps.resets_last)
                for state, value in zip(self.states, new, strict=True):
                    program.store(state, units.place, value)
                program.store(self.y, output + units.place, new[0])
        with program.otherwise():
            for at, lanes in spans(program, width, self.dot.lanes):
                program.store(self.y, output + row * width + at, zeros("float32", lanes))

    def _units(self, now: Expr, row: Expr) -> Iterator[Units]:
        sample = (now * self.batch + self.top + row) * len(self.steps.backwards) + self.way
        program, width = self.program, self.steps.width
        starts = {self.driven: program.let(sample * self.outputs), self.sums: row * self.stride}
        for at, lanes in spans(program, width, self.dot.width):
            driven, recalled = (
                [load(buffer, start + gate * width + at, lanes) for gate in range(self.steps.gates)]
                for buffer, start in starts.items()
            )
            states = [load(state, row * width + at, lanes) for state in self.states]
            yield Units(program, row * width + at, driven, recalled, states)

    def _multiply(self, source: Buffer, first: int, gates: int) -> None:
        """Fill `sums` with what the rows of `source` add to some gates."""
        program, dot, width = self.program, self.dot, self.steps.width
        with program.loop("row", self.count) as row:
            self._stage(source, row)
        panels = ceil_div(width, dot.width)
        for height in self.heights:
            with program.when(self.count == height), program.loop("panel", gates * panels) as index:
                rows = [row * self.panels.length for row in range(height)]
                panel = (self.way * self.steps.gates + first) * panels + index
                sums = self.panels.multiply(self.factors, TileRows(rows), panel, Lookahead(0, 0, 1))
                column = program.let((first + index // panels) * width + index % panels * dot.width)
                for row, vectors in enumerate(sums):
                    for lane, vector in zip(range(0, dot.width, dot.lanes), vectors, strict=True):
                        self._write_sums(row, column + lane, vector)

    def _write_sums(self, row: int, column: Expr, sums: Expr) -> None:
        lanes, size = self.dot.lanes, len(self.steps.backwards) * self.outputs + _OVERHANG
        scales, bias, total = (
            load(self.channels, index * size + self.way * self.outputs + column, lanes)
            for index in range(3)
        )
        if self.steps.kind == "int8":
            offset = number(_ZERO_POINT - self.dot.input_offset, lanes, "int32")
            sums = cast("float32", sums - cast("int32", total) * offset)
            scales = scales * splat(load(self.scales, row), lanes)
        self.program.store(self.sums, row * self.stride + column, sums * scales + bias)

    def _stage(self, source: Buffer, row: Expr) -> None:
        """Copy one row for the product, quantized with its own scale if the layer is INT8."""
        program, width, gain = self.program, self.steps.width, None
        if self.steps.kind == "int8":
            top = program.variable("top", number(SMALLEST_PEAK, self.dot.width))
            for at, lanes in spans(program, width, self.dot.width):
                sizes = program.let(tirx.abs(load(source, row * width + at, lanes)))
                sizes = pick([sizes], [lane % lanes for lane in range(self.dot.width)])
                program.assign(top, tirx.Max(load(top, 0), sizes))
            peak = across_lanes(program, tirx.Max, load(top, 0))
            program.store(self.scales, row, peak / LARGEST_LEVEL)
            gain = program.let(LARGEST_LEVEL / peak)
        for at, lanes in spans(program, width, self.dot.width):
            x = load(source, row * width + at, lanes)
            if gain is not None:
                x = x * splat(gain, lanes) + number(ROUNDER + _ZERO_POINT, lanes)
                x = cast(self.dot.input_type, tirx.reinterpret(vector_type("int32", lanes), x))
            program.store(self.factors, row * self.panels.length + at, x)

    def _copy(self, source: Buffer, start: Expr, target: Buffer, end: Expr) -> None:
        with self.program.loop("value", self.count * self.steps.width) as index:
            self.program.store(target, end + index, load(source, start + index))
