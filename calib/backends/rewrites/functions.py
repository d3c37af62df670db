"""Replacing an operator by the body that ONNX defines it with."""

from typing import Any

import onnx
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import Rule
from calib.backends.rewrites.values import UnsupportedError


def expand(*operators: str) -> Rule:
    return Rule(operators, function_body)


def function_body(node: ir.Node, build: Builder) -> list[ir.Value | None]:
    schema = onnx.defs.get_schema(node.op_type, build.opset)
    body = _body(schema, node, build.opset)
    attributes: dict[str, Any] = {
        name: ir.serde.deserialize_attribute(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.type
    }
    attributes.update(node.attributes)
    values = dict(zip(body.input, node.inputs, strict=False))
    for step in body.node:
        given = {each.name: _resolved(each, attributes) for each in step.attribute}
        inputs = [values.get(name) for name in step.input]
        outputs = _write(build, step, inputs, given)
        values.update((name, each) for name, each in zip(step.output, outputs, strict=True) if name)
    return [values.get(name) for name in body.output]


def _body(schema: Any, node: ir.Node, opset: int) -> onnx.FunctionProto:
    """The newest body that the model's opset can hold. Some depend on the node and its types."""
    plain = schema.function_opset_versions
    versions = [*plain, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= opset), default=None)
    if version is None:
        raise UnsupportedError(f"ONNX has no simpler form of it at opset {opset}")
    if version in plain:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [
        onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type
        for value in node.inputs
    ]
    body = schema.get_context_dependent_function_with_opset_version(
        version,
        ir.serde.serialize_node(node).SerializeToString(),
        [each.SerializeToString() for each in types],
    )
    if not body:
        raise UnsupportedError("ONNX has no simpler form of it for these inputs and attributes")
    return onnx.FunctionProto.FromString(body)


def _resolved(proto: onnx.AttributeProto, outer: dict[str, Any]) -> ir.Attr | None:
    if proto.type == onnx.AttributeProto.GRAPH:
        raise UnsupportedError("ONNX defines it with control flow")
    if not proto.ref_attr_name:
        return ir.serde.deserialize_attribute(proto)
    given = outer.get(proto.ref_attr_name)
    return None if given is None else ir.Attr(proto.name, given.type, given.value)


def _write(
    build: Builder, step: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]
) -> list[ir.Value]:
    if step.op_type == "Identity":
        return inputs
    if step.op_type == "CastLike" and inputs[1].dtype is not None:
        return [build.cast(inputs[0], inputs[1].dtype)]
    if step.op_type == "Cast":
        return [build.cast(inputs[0], ir.DataType(attributes["to"].value))]
    return build.several(len(step.output), step.op_type, *inputs, **attributes)
