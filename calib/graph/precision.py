"""Computing a half-precision model in float32, where neither statistics nor scales overflow."""

import copy

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor

_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def has_half_precision(model: ir.Model) -> bool:
    values = ir.convenience.create_value_mapping(model.graph).values()
    attributes = (each for node in model.graph.all_nodes() for each in node.attributes.values())
    return any(value.dtype in _HALF for value in values) or any(map(_is_half, attributes))


def widen_to_float32(model: ir.Model) -> None:
    """Change the types inside the graph; its inputs and outputs keep theirs."""
    graph = model.graph
    inputs = {value: value.dtype for value in graph.inputs if value.dtype in _HALF}
    outputs = {v: v.dtype for v in graph.outputs if v.dtype in _HALF and v not in inputs}

    for each in model.graphs():
        for value in (*each.inputs, *each.initializers.values()):
            if value not in inputs:
                _widen_value(value)
    for node in graph.all_nodes():
        for value in node.outputs:
            _widen_value(value)
        for name, attribute in list(node.attributes.items()):
            if _is_half(attribute) and attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
            elif _is_half(attribute):
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)

    editor = Editor(graph)
    for value in inputs:
        uses = list(value.uses())
        wide = editor.node("Cast", f"{value.name}_float32", [value], to=ir.DataType.FLOAT)
        for node, index in uses:
            node.replace_input_with(index, wide)
    for value, dtype in outputs.items():
        assert dtype is not None
        narrow = editor.node("Cast", f"{value.name}_half", [value], to=dtype)
        narrow.dtype, narrow.shape = dtype, value.shape
        editor.replace_output(value, narrow)
    graph.sort()


def _is_half(attribute: ir.Attr) -> bool:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.value.dtype in _HALF
    return attribute.name in ("to", "dtype", "output_datatype") and attribute.value in _HALF


def _widen_value(value: ir.Value) -> None:
    if value.const_value is not None and value.const_value.dtype in _HALF:
        value.const_value = _widened(value.const_value)
    if value.dtype in _HALF:
        value.type = copy.deepcopy(value.type)  # A clone shares it with the source.
        value.dtype = ir.DataType.FLOAT


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
