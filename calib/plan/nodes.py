"""The QuantizeLinear and DequantizeLinear nodes of one tensor."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from calib.formats import Encoding, Stored
from calib.graph.editing import Editor

# ONNX has 16-bit Q/DQ only from opset 21, which some runtimes do not read.
_WIDE_DOMAIN = "com.microsoft"


def write_pair(editor: Editor, name: str, value: ir.Value, encoding: Encoding) -> ir.Value:
    """Add a QuantizeLinear and a DequantizeLinear after a float value."""
    settings = _settings(editor, name, encoding)
    integers = _node(editor, "QuantizeLinear", f"{name}_quantized", [value, *settings], encoding)
    rounded = _node(editor, "DequantizeLinear", f"{name}_rounded", [integers, *settings], encoding)
    rounded.dtype, rounded.shape = ir.DataType.FLOAT, value.shape
    return rounded


def write_stored(editor: Editor, name: str, stored: Stored) -> ir.Value:
    """Add the integers as a constant, behind a DequantizeLinear."""
    encoding, integers = stored
    if encoding.format.dtype == "int4":
        integers = integers.astype(ml_dtypes.int4)
    settings = _settings(editor, name, encoding)
    inputs = [editor.constant(f"{name}_quantized", integers), *settings]
    restored = _node(editor, "DequantizeLinear", f"{name}_rounded", inputs, encoding)
    restored.dtype, restored.shape = ir.DataType.FLOAT, ir.Shape(integers.shape)
    return restored


def _settings(editor: Editor, name: str, encoding: Encoding) -> list[ir.Value]:
    scale = editor.constant(f"{name}_scale", np.asarray(encoding.scale, np.float32))
    if encoding.format.block_size:
        return [scale]
    zero_point = np.full(np.shape(encoding.scale), encoding.zero_point, encoding.dtype)
    return [scale, editor.constant(f"{name}_zero_point", zero_point)]


def _node(
    editor: Editor, op_type: str, name: str, inputs: list[ir.Value], encoding: Encoding
) -> ir.Value:
    # The axis is always written where it matters, since TensorRT's default is not ONNX's.
    layout = {"axis": encoding.axis, "block_size": encoding.format.block_size}
    result = editor.node(
        op_type, name, inputs, **{k: v for k, v in layout.items() if v is not None}
    )
    if encoding.dtype.itemsize == 2 and (node := result.producer()):
        editor.graph.opset_imports.setdefault(_WIDE_DOMAIN, 1)
        node.domain = _WIDE_DOMAIN
    return result
