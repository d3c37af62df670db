"""Keeping what lies between layers in float, which is what keeps `relay.quantize` accurate.

Relay's own rules there round biases to 8 bits, overflow in concatenations, and give up on
everything after a global pooling. It has no rule for `copy`, so what follows one starts from float.
"""

from typing import Any

import numpy as np
from tvm import relay

from calib.backends.relay.expressions import op_name
from calib.backends.relay.module import expressions
from calib.backends.relay.module.expressions import call_again, name_of


def end_integers_after_layers(function: relay.Function, *, equalize: bool) -> relay.Function:
    """Put a `copy` after each layer.

    With `equalize`, each output channel's weights are stretched to the same largest magnitude and
    its result is shrunk again, so that one scale for the whole tensor suits every channel.
    """

    def rule(call: relay.Call, operands: list[Any]) -> relay.Call:
        if op_name(call) not in expressions.LAYERS:
            return call_again(call, operands)
        axes = _channel_axes(call) if equalize else None
        if axes is None:
            return relay.copy(call_again(call, operands))
        weights, (weight_axis, output_axis) = operands[1].data.numpy(), axes
        others = tuple(axis for axis in range(weights.ndim) if axis != weight_axis)
        largest = np.abs(weights).max(axis=others, keepdims=True)
        largest[largest == 0] = 1
        result = relay.copy(call_again(call, [operands[0], relay.const(weights / largest)]))
        trailing = [1] * (len(call.checked_type.shape) - 1 - output_axis)
        restored = result * relay.const(largest.reshape(-1, *trailing))
        return call_again(restored, list(restored.args), name_of(call))

    return expressions.rewrite_calls(expressions.typed(function)["main"], rule)


def drop_copies(function: relay.Function) -> relay.Function:
    def rule(call: relay.Call, operands: list[Any]) -> Any:
        return operands[0] if op_name(call) == "copy" else call_again(call, operands)

    return expressions.rewrite_calls(function, rule)


def _channel_axes(layer: relay.Call) -> tuple[int, int] | None:
    """The axes of the output channels in constant weights and in the result, if each has one."""
    weights, shape = layer.args[1], layer.checked_type.concrete_shape
    if not isinstance(weights, relay.Constant) or op_name(layer) == "nn.batch_matmul":
        return None
    if op_name(layer) == "nn.dense":
        return 0, len(shape) - 1
    layout = layer.attrs.out_layout or layer.attrs.data_layout
    weight_axis, output_axis = layer.attrs.kernel_layout.index("O"), layout.index("C")
    whole = layout.isalpha() and layer.attrs.kernel_layout.isalpha()
    matches = whole and weights.data.shape[weight_axis] == shape[output_axis]
    return (weight_axis, output_axis) if matches else None
