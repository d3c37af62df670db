"""Telling models apart by what they compute."""

import hashlib
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.editing import operator

_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def fingerprint(model: ir.Model) -> str:
    """A digest of the opsets, operators, attributes, wiring, types and constants.

    Tensors' names count, since ranges are kept by them. Left out is how a file stores the model:
    the names and order of nodes, the form and place of constants, declared shapes and metadata.
    """
    functions = sorted(model.functions.values(), key=lambda each: each.identifier())
    parts: list[object] = [_opsets(model.graph), _graph(model.graph)]
    for function in functions:
        defaults = sorted(map(_attribute, function.attributes.values()))
        parts += [function.identifier(), defaults, _opsets(function.graph), _graph(function.graph)]
    return _digest(parts)


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _opsets(graph: ir.Graph) -> list[tuple[str, int | None]]:
    used = {node.domain for node in graph.all_nodes()}
    return [(domain, graph.opset_imports.get(domain)) for domain in sorted(used)]


def _graph(graph: ir.Graph) -> str:
    # An input with a default value is a constant to calib, unless a calibration has it as an input.
    inputs = [(v.name, int(v.dtype or 0)) for v in graph.inputs if not v.is_initializer()]
    outputs = [value.name for value in graph.outputs]
    statements = []
    for value in graph.initializers.values():
        if value.const_value is not None and (value.uses() or value.is_graph_output()):
            statements.append(repr((value.name, _tensor(value.const_value))))
    for node in graph:
        if operator(node) == "Constant" and (tensor := _held_by(node)) is not None:
            statements.append(repr((node.outputs[0].name, _tensor(tensor))))
        else:
            attributes = sorted(map(_attribute, node.attributes.values()))
            statements.append(repr((node.op_identifier(), _wiring(node), attributes)))
    return _digest((inputs, outputs, sorted(statements)))


def _held_by(constant: ir.Node) -> ir.TensorProtocol | None:
    if [attribute.is_ref() for attribute in constant.attributes.values()] != [False]:
        return None
    return ir.convenience.get_const_tensor(constant.outputs[0])


def _wiring(node: ir.Node) -> list[list[str]]:
    """The names of the inputs and outputs, without the optional ones left empty at the end."""
    wiring = [
        [(value and value.name) or "" for value in side] for side in (node.inputs, node.outputs)
    ]
    for names in wiring:
        while names and not names[-1]:
            names.pop()
    return wiring


def _attribute(attribute: ir.Attr) -> tuple[str, str]:
    value = attribute.value
    content: object
    if attribute.is_ref() or value is None:
        content = ("from", attribute.ref_attr_name)
    elif attribute.type in _GRAPHS:
        content = [_graph(each) for each in _listed(attribute, ir.AttributeType.GRAPH)]
    elif attribute.type in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS):
        content = [_tensor(each) for each in _listed(attribute, ir.AttributeType.TENSOR)]
    elif attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
        content = np.asarray(value, np.float32).tolist()  # A fresh export still holds doubles.
    elif attribute.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
        content = np.asarray(value, np.int64).tolist()
    else:
        content = ir.serde.serialize_attribute(
            ir.Attr("", attribute.type, value)
        ).SerializeToString()
    return attribute.name, repr(content)


def _listed(attribute: ir.Attr, single: ir.AttributeType) -> list[Any]:
    return [attribute.value] if attribute.type == single else list(attribute.value)


def _tensor(tensor: ir.TensorProtocol) -> tuple[object, ...]:
    if tensor.dtype.is_string():
        content = repr(list(ir.serde.serialize_tensor(tensor).string_data)).encode()
    else:
        content = tensor.tobytes()
    return int(tensor.dtype), tensor.shape.numpy(), hashlib.sha256(content).hexdigest()
