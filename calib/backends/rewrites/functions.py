"""Replacing an operator by the body that ONNX defines it with."""

from typing import Any

import onnx
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import Rule
from calib.backends.rewrites.values import UnsupportedError, array_of, attribute
from calib.graph.editing import bodies


def expand(*operators: str) -> Rule:
    return Rule(operators, function_body)


def function_body(node: ir.Node, build: Builder) -> list[ir.Value | None]:
    schema = onnx.defs.get_schema(node.op_type, build.opset)
    proto = _body(schema, node, build.opset)
    # A body declares every optional output, but makes only those that the node has.
    made = {name for step in proto.node for name in step.output}
    places = [index for index, name in enumerate(proto.output) if name in made]
    proto.output[:] = [proto.output[index] for index in places]
    body = ir.serde.deserialize_function(proto)
    attributes: dict[str, Any] = {
        name: ir.serde.deserialize_attribute(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.type
    }
    attributes.update(node.attributes)
    values: dict[Any, ir.Value | None] = dict(zip(body.inputs, node.inputs, strict=False))
    outputs = dict(zip(places, _write_all(build, body.graph, values, attributes), strict=True))
    return [outputs.get(index) for index in range(len(node.outputs))]


def _write_all(
    build: Builder, body: ir.Graph, values: dict[Any, ir.Value | None], attributes: dict[str, Any]
) -> list[ir.Value | None]:
    """Write the body's nodes. `values` holds what stands for each of its values in the model."""
    for step in body:
        given = {name: _resolved(each, attributes) for name, each in step.attributes.items()}
        inputs = [values.get(each) for each in step.inputs]
        if step.op_type == "If" and (condition := array_of(inputs[0])) is not None:
            branch = attribute(step, "then_branch" if condition else "else_branch")
            outputs = _write_all(build, branch, values, attributes)
        else:
            for graph in bodies(step):
                # A Scan's or a Loop's body gets inputs of the same types as the node's own.
                for inner, outer in zip(graph.inputs, inputs, strict=False):
                    inner.type = inner.type or (outer.type if outer else None)
                _adopt(build, graph, values, attributes)
            outputs = [*_write(build, step, inputs, given)]
        values.update(zip(step.outputs, outputs, strict=True))
    return [values.get(output) for output in body.outputs]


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


def _resolved(inner: ir.Attr, outer: dict[str, Any]) -> ir.Attr | None:
    if inner.ref_attr_name is None:
        return inner
    given = outer.get(inner.ref_attr_name)
    return None if given is None else ir.Attr(inner.name, given.type, given.value)


def _adopt(
    build: Builder, graph: ir.Graph, values: dict[Any, ir.Value | None], attributes: dict[str, Any]
) -> None:
    """Let a loop's body read the model's values, and give it names that the model lacks."""
    for value in graph.inputs:
        value.name = build.name(f"{value.name}")
    for node in graph.all_nodes():
        node.name = build.name(node.op_type)
        for value in node.outputs:
            value.name = build.name(f"{value.name}")
        for index, source in enumerate(node.inputs):
            node.replace_input_with(index, values.get(source, source))
        for name in list(node.attributes):
            if resolved := _resolved(node.attributes.pop(name), attributes):
                node.attributes[name] = resolved


def _write(
    build: Builder, step: ir.Node, inputs: list[Any], attributes: dict[str, Any]
) -> list[ir.Value]:
    if step.op_type == "Identity":
        return inputs
    if step.op_type == "CastLike" and inputs[1].dtype is not None:
        return [build.cast(inputs[0], inputs[1].dtype)]
    if step.op_type == "Cast":
        return [build.cast(inputs[0], ir.DataType(attributes["to"].value))]
    return build.several(len(step.outputs), step.op_type, *inputs, **attributes)
