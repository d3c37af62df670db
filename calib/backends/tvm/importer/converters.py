"""One ONNX node at a time through TVM's own converters, or through ONNX's if it is constant.

TVM's converters pass over what they do not know in silence, so each result is checked against what
the node asked for.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from calib.backends.rewrites import guards
from calib.backends.tvm.importer.counting import new_size
from calib.backends.tvm.importer.own_converters import OWN_CONVERTERS
from calib.errors import BackendError, CalibError
from calib.graph.editing import bodies, operator, read_by

_DOMAINS = ("", "ai.onnx", "com.microsoft", guards.DOMAIN)
# ONNX's evaluator lacks the older versions of these, which the later ones include.
_FIRST_EVALUATED = {"DequantizeLinear": 19, "QuantizeLinear": 19}
# These repeat the weights' shape, concern 8-bit floats only, or choose the precision of a sum.
_HARMLESS = ("kernel_shape", "round_mode", "saturate", "stash_type", "tvm_custom")


class Converters(onnx_frontend.ONNXGraphImporter):
    """TVM's importer, emitting into a function that somebody else builds."""

    def __init__(self, builder: relax.BlockBuilder, opset: int) -> None:
        super().__init__(shape_dict={}, dtype_dict={})
        self.bb = builder
        self.opset = opset

    @contextlib.contextmanager
    def importing(self, node: ir.Node) -> Iterator[None]:
        """Whatever goes wrong inside ends the import, with an error that names the node."""
        try:
            yield
        except Exception as error:  # TVM's converters raise every kind.
            if isinstance(error, CalibError):
                raise
            cause = str(error).partition("\n")[0]
            raise BackendError(f"TVM cannot import {describe(node)}: {cause}") from error

    def convert(self, node: ir.Node, inputs: Mapping[ir.Value, relax.Expr]) -> list[relax.Expr]:
        """The node's outputs."""
        if node.domain not in _DOMAINS or node.op_type not in operators():
            raise BackendError(f"TVM has no operator {describe(node)}")
        self._nodes = {value.name: expr for value, expr in inputs.items()}
        # The importer prints a failing node's inputs, weights and all.
        with contextlib.redirect_stdout(io.StringIO()):
            self._construct_nodes(onnx.GraphProto(node=[ir.serde.serialize_node(node)]))
        outputs = [self._nodes.get(value.name) for value in node.outputs]
        # Some converters give a scalar zero for an output that they do not compute. But an input
        # of another type than the file declares may well give such an output too.
        is_as_declared = all(_has_declared_type(value, x) for value, x in inputs.items())
        for value, output in zip(node.outputs, outputs, strict=True):
            if is_as_declared and not _has_declared_type(value, output):
                raise NotImplementedError(f"its output {value.name!r} is not supported")
        return [
            self._as_tensor(output) if value.is_graph_output() else output
            for value, output in zip(node.outputs, outputs, strict=True)
        ]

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
        return [
            np.asarray(output, value.dtype.numpy() if value.dtype else None)
            for value, output in zip(node.outputs, outputs, strict=True)
        ]

    def _convert_operator(
        self, op_name: str, inputs: list[relax.Expr], attrs: dict[str, Any], opset: int
    ) -> relax.Expr:
        """Convert one operator, refusing attributes that go unread."""
        attributes = _WatchedAttributes(attrs)
        result = None
        if op_name in OWN_CONVERTERS and not isinstance(inputs[0].ty, relax.ShapeType):
            result = OWN_CONVERTERS[op_name](self.bb, inputs, attributes)
        if result is None:
            result = super()._convert_operator(op_name, inputs, attributes, opset)
        else:
            result = self.bb.normalize(result)
        for name, value in attrs.items():
            if name not in (*attributes.read, *_HARMLESS) and value != _default(op_name, name):
                raise NotImplementedError(f"{name}={value!r} is not supported")
        return self._bound(result, attrs["tvm_custom"]["name"])

    def _as_tensor(self, expr: relax.Expr) -> relax.Expr:
        """Turn a shape or a number, as TVM keeps data-dependent sizes, into a tensor."""
        if tvm.ir.is_prim_expr(expr):
            vector = self._as_tensor(self.bb.normalize(relax.ShapeExpr([expr])))
            return self.bb.emit(relax.op.reshape(vector, ()))
        is_shape = isinstance(expr.ty, relax.ShapeType)
        return self.bb.emit(relax.op.shape_to_tensor(expr)) if is_shape else expr

    def _bound(self, result: Any, name: str) -> Any:
        """Bind a result to a variable, naming its unknown sizes so that its consumers can be
        lowered.
        """
        kind = getattr(result, "ty", None)
        if not isinstance(kind, relax.TensorType) or not isinstance(result, relax.Call):
            return result
        if kind.shape is None and kind.ndim >= 0:
            sizes = [new_size(self.bb) for _ in range(kind.ndim)]
            return self.bb.match_cast(result, relax.TensorType(sizes, kind.dtype))
        return self.bb.emit(result, name)


class _WatchedAttributes(dict[str, Any]):
    """Notes which attributes a converter reads."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        super().__init__(attributes)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.read.add(name)
        return super().pop(name, *default)


def operators() -> set[str]:
    """The operators that TVM can import."""
    return {*onnx_frontend._get_convert_map(), *OWN_CONVERTERS, "If"}


def captured_values(node: ir.Node) -> list[ir.Value]:
    """What the node's subgraphs read from the graph around it."""
    read = [value for inner in _inner_nodes(node) for value in read_by(inner)]
    read += [value for body in bodies(node) for value in body.outputs]
    inside = {body for each in (node, *_inner_nodes(node)) for body in bodies(each)}
    return [value for value in read if value.graph not in inside]


def describe(node: ir.Node) -> str:
    return f"{operator(node)} (node {node.name or node.outputs[0].name!r})"


def _inner_nodes(node: ir.Node) -> list[ir.Node]:
    graphs = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    return [inner for graph in graphs for inner in graph.all_nodes()]


def _default(op_type: str, name: str) -> Any:
    declared = onnx.defs.get_schema(op_type).attributes if onnx.defs.has(op_type) else {}
    if name not in declared or not declared[name].default_value.type:
        return None
    return onnx.helper.get_attribute_value(declared[name].default_value)


def _has_declared_type(value: ir.Value, expr: Any) -> bool:
    kind = getattr(expr, "ty", None)
    if not isinstance(kind, relax.TensorType) or not (value.uses() or value.is_graph_output()):
        return True
    has_rank = value.shape is None or kind.ndim in (-1, len(value.shape))
    return has_rank and (value.dtype is None or str(kind.dtype) == value.dtype.numpy().name)
