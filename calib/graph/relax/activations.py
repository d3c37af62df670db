"""Restoring the ONNX form of the activations that TVM's front ends decompose."""

import math

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, constant, input_at, made_by
from calib.graph.relax.values import known_sizes, operand, rewrite

# torch's test that a whole row equals one number, from its result back to the scores.
_WHOLE_ROW_EQUALS = ("Not", "Cast", "ReduceMax", "Cast", "Not", "Equal")


def _number(node: ir.Node | None, index: int = 1) -> float | None:
    array = constant(input_at(node, index)) if node else None
    return float(array) if array is not None and array.ndim == 0 else None


def join_clips(node: ir.Node, editor: Editor) -> None:
    """Merge torch's separate lower and upper clamps into one Clip."""
    lower = made_by(operand(node), "Clip") if node.op_type == "Clip" else None
    if lower and input_at(lower, 2) is None and input_at(node, 1) is None:
        rewrite(node, "Clip", [operand(lower), input_at(lower, 1), input_at(node, 2)])


def name_hard_gates(node: ir.Node, editor: Editor) -> None:
    """Turn decomposed HardSigmoid and HardSwish back into single nodes."""
    divisor = _number(node) if node.op_type == "Div" else 1.0
    if not divisor or node.op_type not in ("Clip", "Div", "Mul"):
        return
    last = operand(node) if node.op_type == "Div" else node.outputs[0]
    if ramp := _ramp(last, divisor):
        x, slope, offset = ramp
        alpha, beta = ir.AttrFloat32("alpha", slope), ir.AttrFloat32("beta", offset)
        rewrite(node, "HardSigmoid", [x], alpha, beta)
    elif product := made_by(last, "Mul"):
        for index in (0, 1):
            x, gate = operand(product, 1 - index), _ramp(operand(product, index), divisor)
            if gate and gate[0] is x and np.allclose(gate[1:], (1 / 6, 0.5), rtol=1e-6):
                rewrite(node, "HardSwish", [x])
                break


def _ramp(value: ir.Value, height: float) -> tuple[ir.Value, float, float] | None:
    """`x`, `slope` and `offset`, if the value is `height * clip(slope * x + offset, 0, 1)`."""
    if height == 1 and (named := made_by(value, "HardSigmoid")):
        return operand(named), named.attributes["alpha"].value, named.attributes["beta"].value
    clip = made_by(value, "Clip")
    adding = clip and made_by(operand(clip), "Add")
    offset = _number(adding)
    if not adding or offset is None or (_number(clip), _number(clip, 2)) != (0, height):
        return None
    x = operand(adding)
    if not (x.dtype and x.dtype.is_floating_point()):
        return None
    if (scaling := made_by(x, "Mul")) and (slope := _number(scaling)):
        return operand(scaling), slope / height, offset / height
    return x, 1 / height, offset / height


def guard_softmax_plainly(node: ir.Node, editor: Editor) -> None:
    """Replace torch's test for fully masked rows with an IsNaN of the softmax's result."""
    softmax = made_by(node.inputs[2], "Softmax") if node.op_type == "Where" else None
    if softmax is None:
        return
    test, steps = operand(node), {}
    for op_type in _WHOLE_ROW_EQUALS:
        if (step := made_by(test, op_type)) is None:
            return
        test, steps[op_type] = operand(step), step
    row, weights = steps["ReduceMax"].attributes, softmax.outputs[0]
    if (
        test is softmax.inputs[0]
        and _number(steps["Equal"]) == -math.inf
        and row.get_int("keepdims")
        and list(row.get_ints("axes") or ()) == [softmax.attributes.get_int("axis")]
    ):
        is_nan = ir.Value(name=editor.name(f"{node.name}/IsNaN"))
        node.prepend(ir.node("IsNaN", [weights], outputs=[is_nan], name=is_nan.name))
        filling = made_by(node.inputs[1], "Expand")
        is_needless = filling and known_sizes(filling.outputs[0]) == known_sizes(weights)
        zeros = operand(filling) if filling and is_needless else node.inputs[1]
        rewrite(node, "Where", [is_nan, zeros, weights])
