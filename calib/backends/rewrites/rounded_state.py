"""Marking in ONNX that a recurrent layer quantizes its hidden state, as TVM's kernel does.

ONNX's own operators cannot say so. The node therefore keeps its name, inputs and attributes, but
moves to a custom domain where the model defines it as a Scan. ONNX Runtime runs that definition
when it simulates or checks the backend. The backend itself reads only the node.
"""

from collections.abc import Collection

import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.cells import Cell
from calib.backends.rewrites.recurrent import as_scans
from calib.backends.rewrites.stored_recurrence import has_integer_weights
from calib.graph.editing import Editor, operator
from calib.graph.recurrent import RECURRENT

LARGEST_LEVEL = 127
SMALLEST_PEAK = 2.0**-60  # A state of zeros must not be divided by zero.

_DOMAIN = "calib.rounded_state"
_MARK = "calib.rounds_state"  # A key in a node's metadata.
_IR_WITH_FUNCTIONS = 8


def define_rounded_states(model: ir.Model, float_nodes: Collection[str]) -> None:
    """Give each quantized recurrent node its definition. `float_nodes` keep float arithmetic."""
    nodes = [node for node in model.graph if operator(node) in RECURRENT]
    for node in (x for x in nodes if has_integer_weights(x) and x.name not in float_nodes):
        node.domain = f"{_DOMAIN}{len(model.functions)}"
        function = _definition(node, model.opset_imports[""])
        model.functions[function.identifier()] = function
        model.opset_imports[node.domain] = 1
        model.ir_version = max(model.ir_version, _IR_WITH_FUNCTIONS)


def drop_definitions(model: ir.Model) -> None:
    """Move the nodes back to ONNX's domain, leaving a mark that `rounds_state` reads."""
    for node in (node for node in model.graph if node.domain.startswith(_DOMAIN)):
        del model.functions[node.op_identifier()]
        node.domain, node.metadata_props[_MARK] = "", "true"


def rounds_state(node: ir.Node) -> bool:
    return _MARK in node.metadata_props


def _definition(node: ir.Node, opset: int) -> ir.Function:
    inputs = [ir.Value(name=f"input{index}") for index in range(len(node.inputs))]
    for parameter, given in zip(inputs, node.inputs, strict=True):
        if given is not None:
            parameter.type, parameter.shape = given.type, given.shape
    inputs[0].type = inputs[1].type
    present = [given and parameter for parameter, given in zip(inputs, node.inputs, strict=True)]
    copy = ir.node(node.op_type, present, node.attributes, name="steps")
    graph = ir.Graph(inputs, [], nodes=[copy], opset_imports={"": opset})
    results = as_scans(copy, Builder(copy, Editor(graph), opset), _RoundingCell)
    graph.outputs.extend(results[: len(node.outputs)])
    graph.remove(copy, safe=True)
    for name in list(graph.initializers):  # A function can have none.
        value = graph.initializers.pop(name)
        made = ir.node("Constant", [], {"value": value.const_value}, outputs=[value])
        graph.insert_before(graph[0], made)
    attributes = [ir.Attr(name, each.type, None) for name, each in node.attributes.items()]
    return ir.Function(node.domain, node.op_type, graph=graph, attributes=attributes)


class _RoundingCell(Cell):
    """A cell that quantizes each sample's state at each step, with a scale of its own."""

    def multiply_hidden(self, build: Builder, hidden: ir.Value, first: int, gates: int) -> ir.Value:
        peak = build.Max(build.reduce("ReduceMax", build.Abs(hidden), [1]), SMALLEST_PEAK)
        scale = build.Div(peak, LARGEST_LEVEL)
        rounded = build.Mul(build.Round(build.Div(hidden, scale)), scale)
        return super().multiply_hidden(build, rounded, first, gates)
