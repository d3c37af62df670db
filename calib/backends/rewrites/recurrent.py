"""LSTM, GRU and RNN in simpler operators: unrolled step by step, or as a Scan."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.cells import Cell
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import length, operand
from calib.graph.editing import input_at
from calib.graph.recurrent import LENGTHS, RECURRENT, directions

# One pass over the sequence. It gives each last state, and then the outputs of all steps.
_Pass = Callable[[Cell, ir.Value], list[ir.Value]]


@rewrites(*RECURRENT)
def unroll(node: ir.Node, build: Builder) -> list[ir.Value]:
    return _respell(node, build, Cell, _unrolled)


def as_scans(node: ir.Node, build: Builder, cell: type[Cell]) -> list[ir.Value]:
    """The node's outputs, from a Scan for each direction."""
    return _respell(node, build, cell, _scanned)


def _respell(node: ir.Node, build: Builder, cell: type[Cell], run: _Pass) -> list[ir.Value]:
    runs = [run(cell(node, build, index), operand(node)) for index in range(len(directions(node)))]
    *states, sequences = zip(*runs, strict=True)
    return [build.stack(sequences, 1), *(build.stack(each, 0) for each in states)]


def _unrolled(cell: Cell, x: ir.Value) -> list[ir.Value]:
    build, lengths = cell.build, input_at(cell.node, LENGTHS)
    driven, states, outputs = cell.drive(x), cell.first_states(x), []
    order = -1 if cell.goes_backwards else 1
    for time in range(length(x, 0))[::order]:
        is_due = lengths and build.Unsqueeze(build.Greater(lengths, time), [1])
        *states, output = cell.step(build, states, build.Gather(driven, np.int64(time)), is_due)
        outputs.append(output)
    return [*states, build.stack(outputs[::order], 0)]


def _scanned(cell: Cell, x: ir.Value) -> list[ir.Value]:
    build, states, scanned = cell.build, cell.first_states(x), [cell.drive(x)]
    widths = [*[cell.width] * len(states), cell.gates * cell.width]
    inputs = [ir.val(build.name("step_input"), x.dtype, [None, width]) for width in widths]
    is_due = None
    if (lengths := input_at(cell.node, LENGTHS)) is not None:
        times = build.Unsqueeze(build.Range(0, build.size(x, 0), 1), [1, 2])
        ends = build.Unsqueeze(build.cast(lengths, ir.DataType.INT64), [1])
        scanned.append(build.Less(times, ends))
        is_due = ir.val(build.name("is_due"), ir.DataType.BOOL, [None, 1])

    def step(inner: Builder) -> list[ir.Value]:
        *new, output = cell.step(inner, inputs[:-1], inputs[-1], is_due)
        return [*new, inner.Identity(output)]

    results = build.several(
        len(states) + 1,
        "Scan",
        *states,
        *scanned,
        body=build.graph([*inputs, is_due] if is_due else inputs, step),
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(cell.goes_backwards)] * len(scanned),
        scan_output_directions=[int(cell.goes_backwards)],
    )
    for result in results:
        result.type = x.type
    return results
