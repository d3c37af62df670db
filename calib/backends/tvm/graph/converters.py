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

from calib.errors import BackendError

_DOMAINS = ("", "ai.onnx", "com.microsoft")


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
        # The importer prints a failing node's inputs, weights and all.
        with contextlib.redirect_stdout(io.StringIO()):
            self._construct_nodes(onnx.GraphProto(node=[ir.serde.serialize_node(node)]))
        return [self._nodes.get(value.name) for value in node.outputs]

    def evaluate(self, node: ir.Node, inputs: Mapping[ir.Value, np.ndarray]) -> list[np.ndarray]:
        """The outputs of a node whose inputs are all known."""
        evaluator = ReferenceEvaluator(
            onnx.GraphProto(
                node=[ir.serde.serialize_node(node)],
                input=[onnx.ValueInfoProto(name=value.name) for value in inputs],
                output=[onnx.ValueInfoProto(name=value.name) for value in node.outputs],
            ),
            opsets={"": self.opset},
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
