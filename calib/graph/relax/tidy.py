"""Merging what Relax writes in several steps, so that calib finds whole layers.

Each rule looks at one node and at those before it, and leaves unused nodes for `prune`.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from calib.graph.editing import Editor, constant, input_at, made_by, prune, sole_reader
from calib.graph.relax.activations import guard_softmax_plainly, join_clips, name_hard_gates
from calib.graph.relax.operators.layouts import BACK_FROM_LAYER
from calib.graph.relax.values import known_sizes, operand, rewrite

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Max", "Min", "Concat", "PRelu"}
_ELEMENTWISE |= {"Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "Erf", "Softplus", "Selu"}
_ELEMENTWISE |= {"HardSigmoid", "HardSwish"}


def tidy(model: ir.Model) -> None:
    prune(model.graph)
    if any(value.shape is None or value.shape.has_unknown_dim() for value in _results(model)):
        passes.ShapeInferencePass(strict_mode=False)(model)  # Relax gives up on whole shapes.
    editor = Editor(model.graph)
    for rules in (
        (join_clips, name_hard_gates, guard_softmax_plainly, _skip_idle_step),
        (_stay_channels_first, _cancel_transposes),
        (_take_in_bias, _share_weights, _multiply_unflattened, _skip_idle_step),
        (_join_reshapes, _skip_idle_step),
    ):
        for node in list(model.graph):
            for rule in rules:
                if node.graph is not None:
                    rule(node, editor)
        prune(model.graph)


def _results(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph for value in node.outputs]


def _bypass(node: ir.Node, value: ir.Value) -> None:
    if not node.outputs[0].is_graph_output():
        node.outputs[0].replace_all_uses_with(value)
        assert node.graph is not None
        node.graph.remove(node, safe=True)


def _join_reshapes(node: ir.Node, editor: Editor) -> None:
    if node.op_type == "Reshape" and (earlier := made_by(operand(node), "Reshape")):
        node.replace_input_with(0, operand(earlier))


def _skip_idle_step(node: ir.Node, editor: Editor) -> None:
    if node.op_type in ("Reshape", "Expand") and known_sizes(operand(node)) == known_sizes(
        node.outputs[0]
    ):
        _bypass(node, operand(node))


def _order(transpose: ir.Node) -> list[int]:
    return list(transpose.attributes.get_ints("perm") or ())


def _cancel_transposes(node: ir.Node, editor: Editor) -> None:
    earlier = made_by(operand(node), "Transpose") if node.op_type == "Transpose" else None
    if earlier and _order(node) == np.argsort(_order(earlier)).tolist():
        _bypass(node, operand(earlier))


def _stay_channels_first(node: ir.Node, editor: Editor) -> None:
    """Move elementwise operators into ONNX's layout, so that the transposes around them cancel."""
    if node.op_type not in _ELEMENTWISE:
        return
    given = {index: value for index, value in enumerate(node.inputs) if value is not None}
    moved = [made_by(value, "Transpose") for value in given.values() if constant(value) is None]
    orders = [_order(each) for each in moved if each and BACK_FROM_LAYER in each.meta]
    if not moved or orders != orders[:1] * len(moved) or not orders:
        return
    order, result = orders[0], node.outputs[0]
    if len(result.shape or ()) != len(order):
        return
    for index, value in given.items():
        if (array := constant(value)) is None:
            node.replace_input_with(index, operand(made_by(value, "Transpose") or node))
        elif array.ndim:
            array = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
            array = np.ascontiguousarray(array.transpose(np.argsort(order)))
            node.replace_input_with(index, editor.constant(f"{value.name}_channels_first", array))
    if node.op_type == "Concat":
        node.attributes.add(ir.AttrInt64("axis", order[node.attributes.get_int("axis", 0)]))

    outer = ir.Value(name=editor.name(f"{result.name}/back"), type=result.type, shape=result.shape)
    result.replace_all_uses_with(outer, replace_graph_outputs=True)
    back = ir.node("Transpose", [result], {"perm": order}, outputs=[outer], name=outer.name)
    back.meta[BACK_FROM_LAYER] = True
    node.append(back)
    if outer.is_graph_output():
        outer.name, result.name = result.name, editor.name(f"{result.name}/channels_first")
    result.shape = ir.Shape(list(outer.shape or ())[axis] for axis in np.argsort(order))


def _take_in_bias(node: ir.Node, editor: Editor) -> None:
    """Fold an Add into the convolution before it. Relax's convolutions have no bias."""
    layer = made_by(operand(node), "Conv", "ConvTranspose") if node.op_type == "Add" else None
    if layer is None or len(layer.inputs) > 2 or sole_reader(layer.outputs[0]) is not node:
        return
    bias, weights = constant(node.inputs[1]), constant(layer.inputs[1])
    if bias is None or weights is None or bias.ndim > weights.ndim:
        return
    groups = layer.attributes.get_int("group", 1)
    channels = len(weights) if layer.op_type == "Conv" else weights.shape[1] * groups
    shape = (1,) * (weights.ndim - bias.ndim) + bias.shape
    if bias.size != 1 and not bias.size == shape[1] == channels:
        return
    vector = editor.constant(f"{layer.name}/bias", np.resize(bias, channels))
    # The sum becomes the layer, so that its result keeps the name that the user knows.
    rewrite(node, layer.op_type, [*layer.inputs, vector], *layer.attributes.values())
    node.name = layer.name


def _share_weights(node: ir.Node, editor: Editor) -> None:
    """Drop torch's Expand of a layer's weights to the batch, since MatMul broadcasts anyway."""
    repeating = made_by(node.inputs[1], "Expand") if node.op_type == "MatMul" else None
    if repeating:
        a, b = known_sizes(operand(node)), known_sizes(operand(node, 1))
        if known_sizes(operand(repeating)) == b[-2:] and a[:-2] == b[:-2]:
            node.replace_input_with(1, operand(repeating))


def _multiply_unflattened(node: ir.Node, editor: Editor) -> None:
    """Undo torch's flattening of leading axes around a MatMul, which hides the patterns near it."""
    if node.op_type != "Reshape":
        return
    adding = made_by(operand(node), "Add")
    bias = constant(input_at(adding, 1)) if adding else None
    steps = [adding] if adding and bias is not None and bias.ndim <= 1 else []
    product = made_by(operand(steps[0] if steps else node), "MatMul")
    if product is None or not all(sole_reader(each.outputs[0]) for each in (product, *steps)):
        return
    a, b = operand(product), operand(product, 1)
    whole_a = operand(flattening) if (flattening := made_by(a, "Reshape")) else a
    whole_b = operand(flattening) if (flattening := made_by(b, "Reshape")) else b
    left, right = known_sizes(whole_a), known_sizes(whole_b)
    if len(known_sizes(b)) == 2 and len(left) > 2 and left[-1] == known_sizes(a)[-1]:
        whole_b = b
    elif not (
        len(left) > 2
        and (left[:-2], known_sizes(a)[:-2]) == (right[:-2], known_sizes(b)[:-2])
        and (left[-2:], right[-2:]) == (known_sizes(a)[-2:], known_sizes(b)[-2:])
    ):
        return
    product.replace_input_with(0, whole_a)
    product.replace_input_with(1, whole_b)
    for each in (product, *steps):
        shape = [*list(whole_a.shape or ())[:-1], list(each.outputs[0].shape or [None])[-1]]
        each.outputs[0].shape = ir.Shape(shape)
