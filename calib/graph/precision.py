"""Computing a half-precision model in float32, where neither statistics nor scales overflow."""

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor

_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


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
            if name in ("to", "dtype") and attribute.value in _HALF:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _HALF:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))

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


def _widen_value(value: ir.Value) -> None:
    if value.const_value is not None and value.const_value.dtype in _HALF:
        value.const_value = _widened(value.const_value)
    if value.dtype in _HALF:
        value.dtype = ir.DataType.FLOAT


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
