"""One ONNX node at a time through TVM's own converters, or through ONNX's if it is constant."""

import contextlib
import io
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from calib.backends.tvm.graph.padding import same_pads
from calib.backends.tvm.graph.tensors import static_shape
from calib.errors import BackendError
from calib.signature import Shape

_DOMAINS = ("", "ai.onnx", "com.microsoft")
_POOLS = ("AveragePool", "LpPool", "MaxPool")
# ONNX's evaluator lacks the older versions of these, which the later ones include.
_FIRST_EVALUATED = {"DequantizeLinear": 19, "QuantizeLinear": 19}


class Converters(onnx_frontend.ONNXGraphImporter):
    """TVM's importer, emitting into a function that somebody else builds."""

    def __init__(self, builder: relax.BlockBuilder, opset: int) -> None:
        super().__init__(shape_dict={}, dtype_dict={})
        self.bb = builder
        self.opset = opset

    def convert(self, node: ir.Node, inputs: Mapping[ir.Value, relax.Expr]) -> list[relax.Expr]:
        """The node's outputs. `inputs` includes what its subgraphs read from outside."""
        if node.domain not in _DOMAINS or node.op_type not in operators():
            raise BackendError(f"TVM has no operator {describe(node)}")
        self._nodes = {value.name: expr for value, expr in inputs.items()}
        proto = ir.serde.serialize_node(node)
        if node.op_type in _POOLS and node.inputs[0] is not None:
            _spell_out_pads(proto, node, static_shape(inputs[node.inputs[0]]))
        # The importer prints a failing node's inputs, weights and all.
        with contextlib.redirect_stdout(io.StringIO()):
            self._construct_nodes(onnx.GraphProto(node=[proto]))
        return [self._nodes.get(value.name) for value in node.outputs]

    def evaluate(self, node: ir.Node, inputs: Mapping[ir.Value, np.ndarray]) -> list[np.ndarray]:
        """The outputs of a node whose inputs are all known."""
        opset = max(self.opset, _FIRST_EVALUATED.get(node.op_type, 1))
        evaluator = ReferenceEvaluator(
            onnx.GraphProto(
                node=[ir.serde.serialize_node(node)],
                input=[onnx.ValueInfoProto(name=value.name) for value in inputs],
                output=[onnx.ValueInfoProto(name=value.name) for value in node.outputs],
            ),
            opsets={"": opset},
        )
        outputs = evaluator.run(None, {str(value.name): array for value, array in inputs.items()})
        return [np.asarray(output) for output in outputs]


def operators() -> set[str]:
    """The operators that TVM can import."""
    return {*onnx_frontend._get_convert_map(), "If"}


def captured_values(node: ir.Node) -> list[ir.Value]:
    """What the node's subgraphs read from the graph around it."""
    graphs = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    read = [value for graph in graphs for inner in graph.all_nodes() for value in inner.inputs]
    return [value for value in read if value is not None and value.graph is node.graph]


def describe(node: ir.Node) -> str:
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"{operator} (node {node.name or node.outputs[0].name!r})"


def _spell_out_pads(proto: onnx.NodeProto, node: ir.Node, shape: Shape | None) -> None:
    """TVM gets SAME_LOWER wrong where the stride does not divide the size."""
    pads = shape and same_pads(node, shape[2:], node.attributes.get_ints("kernel_shape", ()))
    if pads:
        kept = [each for each in proto.attribute if each.name not in ("auto_pad", "pads")]
        del proto.attribute[:]
        proto.attribute.extend([*kept, onnx.helper.make_attribute("pads", pads)])
