"""Writing `w8` layers so that ONNX Runtime dequantizes their weights once, at load.

It never folds a DequantizeLinear. Before a convolution that would run at every call, and the layer
would miss the fast layout. With a MatMul it would become a kernel that quantizes the input.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.values import attribute, known, length, operand, rank
from calib.graph.deconvolution import regrouping_of
from calib.graph.editing import Editor, constant, made_by, name_of, prune
from calib.graph.operators import Role, role


def restore_weights_at_load(graph: ir.Graph, float_nodes: Collection[str]) -> None:
    """Dequantize these layers' weights with a Cast and a Mul, which the runtime folds."""
    editor = Editor(graph)
    for node in [node for node in graph if node.name in float_nodes and role(node) is Role.LAYER]:
        reader, index = next(((first, 0) for first in regrouping_of(node)), (node, 1))
        source = made_by(reader.inputs[index], "DequantizeLinear")
        if source is None:
            continue
        _bound_by_clip(editor, node)
        name, integers, axis = f"{node.name}_weight", operand(source), attribute(source, "axis", 1)
        scale = known(source, 1).reshape([-1 if x == axis else 1 for x in range(rank(integers))])
        weights = editor.node("Cast", f"{name}_steps", [integers], to=int(ir.DataType.FLOAT))
        for factor in (scale, *_take_gains(node, integers)):
            weights = editor.node("Mul", name, [weights, editor.constant(f"{name}_scale", factor)])
        weights.dtype, weights.shape = ir.DataType.FLOAT, integers.shape
        reader.replace_input_with(index, weights)
    graph.sort()
    prune(graph)


def _bound_by_clip(editor: Editor, node: ir.Node) -> None:
    """Rewrite `min(relu(x), b)` as `b * clip(x / b, 0, 1)`, which folds into the layers around it.

    Refinement turns a Clip into that Min when it rescales the channels.
    """
    limiting = made_by(node.inputs[0], "Min")
    if limiting is None or len(limiting.inputs) != 2:
        return
    rectifying, bounds = made_by(limiting.inputs[0], "Relu"), constant(limiting.inputs[1])
    if rectifying is None or bounds is None or not ((bounds > 0) & np.isfinite(bounds)).all():
        return
    x = operand(rectifying)
    for op_type, *settings in (("Mul", 1 / bounds), ("Clip", 0, 1), ("Mul", bounds)):
        name = f"{name_of(node)}_input"
        constants = [editor.constant(name, np.asarray(each, np.float32)) for each in settings]
        x = editor.node(op_type, name, [x, *constants])
        x.dtype, x.shape = ir.DataType.FLOAT, operand(node).shape
    node.replace_input_with(0, x)


def _take_gains(node: ir.Node, weights: ir.Value) -> list[np.ndarray]:
    """Bypass a per-channel Mul of the input, and return its factors, shaped for the weights.

    Refinement adds that Mul to help quantize the input, which this layer keeps in float.
    """
    scaling = made_by(node.inputs[0], "Mul") if node.op_type != "ConvTranspose" else None
    gains = constant(scaling.inputs[1]) if scaling else None
    if scaling is None or gains is None or (x := scaling.inputs[0]) is None:
        return []
    spatial, groups = [1] * (rank(weights) - 2), attribute(node, "group", 1)
    if gains.shape not in ((gains.size, *spatial), (1, gains.size, *spatial)):
        return []
    if x.shape is None or len(x.shape) < gains.ndim or x.shape[-1 - len(spatial)] != gains.size:
        return []  # The Mul also broadcasts.
    node.replace_input_with(0, x)
    if spatial:
        outputs = length(weights, 0)
        by_output = np.repeat(gains.reshape(groups, -1, *spatial), outputs // groups, axis=0)
        return [by_output[:1] if groups == 1 else by_output]
    return [gains.reshape((1, -1) if attribute(node, "transB") else (-1, 1))]
