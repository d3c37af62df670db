"""Two graphs that between them show what any one layer does in INT8.

The first runs an INT8 twin beside each float layer, which gives every layer's error at once. The
second adds an input to each layer's result. Fed one layer's error, it is the model with that layer
alone in INT8.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from calib.formats import Encoding, Stored
from calib.formats.format import LAYER_FORMATS
from calib.graph.editing import Editor, name_of
from calib.graph.operators import Role, operators_in
from calib.graph.recurrent import RECURRENT, as_any_layer
from calib.graph.rules import Layer
from calib.plan.decisions import Decisions
from calib.plan.placement import Placement, kernels
from calib.plan.plan import Plan
from calib.plan.qdq import write_qdq
from calib.plan.sites import Site
from calib.refine.adjustments import Adjustments

NO_ERROR = np.zeros((), np.float32)
# The placement of an imaginary backend that runs every layer in every format.
EVERY_FORMAT = Placement(
    layers=frozenset(),
    bridges=frozenset(),
    kernels=tuple(
        row
        for format in LAYER_FORMATS.values()
        if format.weights
        for row in kernels({*operators_in(Role.LAYER), *RECURRENT}, format=format, spatial_axes=3)
    ),
)


@dataclass(frozen=True)
class Twin:
    """The output name and input encoding of a layer's quantized copy."""

    result: str
    input: Encoding | None


def result_of(layer: Layer) -> ir.Value:
    """The layer's output with its bias, which a MatMul gets from the next node."""
    return layer.bias_add.outputs[0] if layer.bias_add else layer.output


def with_twins(
    source: ir.Model, plan: Plan, adjustments: Adjustments
) -> tuple[ir.Model, dict[str, Twin]]:
    """A copy of the float model that also runs each layer as planned, on its float input."""
    model, planned = source.clone(), {name: x for name, x in plan.layers.items() if x.kernel}
    editor, copies, twins = Editor(model.graph), Decisions({}, [], [], {}), {}
    refined: dict[str, Stored] = {}
    for layer, (name, settings) in zip(_layers(model, list(planned)), planned.items(), strict=True):
        last = node = _copy(editor, layer.node, layer.node.inputs)
        if add := layer.bias_add:
            operands = [node.outputs[0] if x is layer.output else x for x in add.inputs]
            last = _copy(editor, add, operands)
        result = last.outputs[layer.output.index() or 0]
        model.graph.outputs.append(result)
        if settings.weights and (
            rounding := adjustments.rounded(settings.weights.format).get(name)
        ):
            format = settings.weights.format
            refined |= rounding.prepare(_layer(node), editor, format)
        copies.layers[name_of(node)] = replace(settings, name=name_of(node))
        if settings.input:
            copies.sites.append(Site(name_of(layer.input), settings.input, (name_of(node),)))
        twins[name] = Twin(name_of(result), settings.input)
    write_qdq(model, copies, refined=refined)
    return model, twins


def with_error_inputs(source: ir.Model, layers: Sequence[str]) -> ir.Model:
    """A copy with one more input for each of these layers, which is added to its result."""
    return with_errors_at(source, [name_of(result_of(x)) for x in _layers(source, layers)])


def with_errors_at(source: ir.Model, tensors: Sequence[str]) -> ir.Model:
    """A copy with one more input for each tensor, added to it. The sum takes the tensor's name."""
    model = source.clone()
    editor = Editor(model.graph)
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for result in [values[name] for name in tensors]:
        # With no shape, it takes a whole tensor as well as `NO_ERROR`.
        error = ir.val(editor.name(f"{result.name}_error"), ir.DataType.FLOAT)
        model.graph.inputs.append(error)
        editor.follow(result, "Add", f"{result.name}_disturbed", error)
    model.graph.sort()
    return model


def _layers(model: ir.Model, names: Sequence[str]) -> list[Layer]:
    nodes = {node.name: node for node in model.graph}
    return [_layer(nodes[name]) for name in names]


def _layer(node: ir.Node) -> Layer:
    layer = as_any_layer(node)
    assert layer is not None
    return layer


def _copy(editor: Editor, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
    outputs = [ir.val(editor.name(f"{x.name}_int8"), ir.DataType.FLOAT) for x in node.outputs]
    attributes, name = list(node.attributes.values()), editor.name(f"{node.name}_twin")
    copy = ir.Node("", node.op_type, inputs, attributes, outputs=outputs, name=name)
    editor.graph.append(copy)
    return copy
