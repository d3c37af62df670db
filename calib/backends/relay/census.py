"""What a quantized module really computes in integers. Relay's passes skip operators silently."""

import math
from typing import Any

import tvm
from tvm import relay

from calib.backends.relay.expressions import calls, node_name, op_name, shape_of, value_of

_PRODUCTS = ("conv", "dense", "matmul")


def take_census(mod: tvm.IRModule) -> dict[str, Any]:
    """Describe the module as plain data, which can be sent to another interpreter.

    `float_nodes` names the layers and poolings that compute in float, `integer_share` is of the
    multiply-adds with weights, and `scales` holds `[scale, zero_point]` for each `qnn.quantize`.
    """
    found = calls(relay.transform.InferType()(mod))
    constants = _constant_calls(found)
    float_nodes, scales, integer, total = [], [], 0, 0
    for index, call in enumerate(found):
        op = op_name(call) or ""
        if op == "qnn.quantize":
            grid = [array for array in map(value_of, call.args[1:]) if array is not None]
            scales.append([array.tolist() for array in grid])
        is_product = any(word in op for word in _PRODUCTS)
        if not (is_product or "pool" in op or op == "mean"):
            continue
        is_integer = "int" in call.args[0].checked_type.dtype
        if not is_integer:
            float_nodes.append(node_name(call) or f"{op} {index}")
        if is_product and (isinstance(call.args[1], relay.Constant) or call.args[1] in constants):
            total += _multiply_adds(call)
            integer += _multiply_adds(call) * is_integer
    share = integer / total if total else None
    return {"float_nodes": float_nodes, "integer_share": share, "scales": scales}


def _constant_calls(found: list[relay.Call]) -> set[relay.Call]:
    constants: set[relay.Call] = set()
    for call in found:
        if all(isinstance(each, relay.Constant) or each in constants for each in call.args):
            constants.add(call)
    return constants


def _multiply_adds(call: relay.Call) -> int:
    data, weights, output = shape_of(call.args[0]), shape_of(call.args[1]), shape_of(call)
    op = op_name(call) or ""
    if "conv" not in op:
        return math.prod(output) * data[-1]
    # Each value on one side meets its channel's slice of the weights.
    side = data if "transpose" in op else output
    return math.prod(side) * math.prod(weights) // side[call.attrs.data_layout.index("C")]
