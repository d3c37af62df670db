"""An LSTM, GRU or RNN as a dense layer for all steps at once, and then a kernel that loops."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax

from calib.backends.rewrites import Builder, attribute, known, rewrites
from calib.backends.rewrites.guards import DOMAIN
from calib.backends.rewrites.rounded_state import rounds_state
from calib.backends.rewrites.stored_recurrence import (
    has_integer_weights,
    input_product,
    integer_weights,
)
from calib.backends.rewrites.values import array_of, operand
from calib.backends.tvm.kernels.recurrent import Steps, channel_table
from calib.backends.tvm.passes.recurrent import call_portable_steps
from calib.graph.editing import input_at
from calib.graph.recurrent import (
    BIAS,
    HIDDEN,
    LENGTHS,
    RECURRENCE,
    RECURRENT,
    WEIGHTS,
    directions,
    unusual_part,
)

STEPS = "RecurrentSteps"


def has_kernel(node: ir.Node) -> bool:
    floats = [array_of(value) for value in node.inputs[WEIGHTS:BIAS]]
    is_float32 = all(x is not None and x.dtype == np.float32 for x in floats)
    return (is_float32 or has_integer_weights(node)) and not unusual_part(node)


@rewrites(*RECURRENT)
def split_recurrence(node: ir.Node, build: Builder) -> list[ir.Value]:
    if has_integer_weights(node):
        kind = "int8" if rounds_state(node) else "w8"
        weights, scales = integer_weights(node, RECURRENCE)
    else:
        kind, weights = "float32", known(node, RECURRENCE)
        scales = np.ones(weights.shape[:2], np.float32)
    ways, outputs, width = weights.shape
    resets_last = bool(attribute(node, "linear_before_reset"))
    steps = Steps(node.op_type, kind, width, outputs // width, directions(node), resets_last)
    bias = known(node, BIAS, np.zeros((ways, 2 * outputs), np.float32))

    driven = _input_product(node, build, kind)
    # The kernel adds each output's bias to its recurrent product, before a GRU's reset.
    early, late = bias[:, :outputs].copy(), bias[:, :outputs] + bias[:, outputs:]
    early[:, : 2 * width if resets_last else outputs] = 0
    driven = build.Add(driven, early.ravel()) if early.any() else driven
    constants = weights.reshape(-1, width, width), channel_table(weights, scales, late - early)

    time, batch = (build.Unsqueeze(build.size(driven, axis), [0]) for axis in range(2))
    lengths = input_at(node, LENGTHS) or build.Expand(build.cast(time, ir.DataType.INT32), batch)
    states = []
    for state in (input_at(node, HIDDEN + index) for index in range(steps.states)):
        if state is None:
            state = build.Expand(np.float32(0), build.Concat([ways], batch, [width], axis=0))
        states.append(state)
    inputs = (driven, *constants, lengths, *states)
    loop = build.unfolded(1 + steps.states, STEPS, *inputs, steps=steps.text)
    loop.domain, y = DOMAIN, loop.outputs[0]
    for result in loop.outputs:
        result.dtype = ir.DataType.FLOAT
        if driven.shape is not None:
            result.shape = ir.Shape(
                [*driven.shape[:1] * (result is y), ways, driven.shape[1], width]
            )
    return list(loop.outputs)


def convert_steps(
    builder: relax.BlockBuilder, inputs: Sequence[relax.Expr], attributes: Mapping[str, Any]
) -> relax.Expr:
    driven, weights, *others = (inputs[index] for index in range(len(inputs)))
    steps = Steps.read(attributes["steps"].decode())
    return call_portable_steps(builder, steps, driven, weights.value.numpy(), others)


def _input_product(node: ir.Node, build: Builder, kind: str) -> ir.Value:
    if kind == "int8":
        return input_product(node, build, integer_weights(node, WEIGHTS))
    if kind == "w8":
        return build.MatMul(operand(node), integer_weights(node, WEIGHTS).restored(build))
    weights = known(node, WEIGHTS)
    return build.MatMul(operand(node), weights.reshape(-1, weights.shape[2]).T.copy())
