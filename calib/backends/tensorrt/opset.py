"""Writing a model at opset 17, the last that TensorRT 8.6 knows.

Its parser takes a newer file without complaint, and reads each operator as opset 17 had it. A
ReduceMean whose axes are an input then reduces every axis.
"""

import onnx
import onnx_ir as ir

from calib.backends.rewrites import attribute, known
from calib.graph.editing import input_at

_OPSET, _IR_VERSION = 17, 8
_SAMPLING_MODES = {"linear": "bilinear", "cubic": "bicubic"}  # GridSample's, renamed in opset 20.
_NEWER_VALUES = ("half_pixel_symmetric", "max", "min", "wrap")


def lower_opset(model: ir.Model) -> None:
    """Lower the model, unless one of its nodes has no form there."""
    opset = model.opset_imports[""]
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    if opset <= _OPSET or not all(_has_older_form(node, opset) for node in nodes):
        return
    for node in nodes:
        if _has_axes_input(node):
            node.attributes["axes"] = ir.AttrInt64s("axes", known(node, 1).ravel().tolist())
            node.resize_inputs(1)
        if _has_renamed_mode(node):
            node.attributes["mode"] = ir.AttrString(
                "mode", _SAMPLING_MODES[attribute(node, "mode")]
            )
        for name in set(node.attributes) - set(_schema(node, _OPSET).attributes):
            del node.attributes[name]
    model.opset_imports[""], model.ir_version = _OPSET, _IR_VERSION


def is_spelt_anew(node: ir.Node) -> bool:
    """Whether opset 17 has the node's operator, but in a different form."""
    return _has_axes_input(node) or _has_renamed_mode(node)


def _has_axes_input(node: ir.Node) -> bool:
    is_changed = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
    return is_changed and input_at(node, 1) is not None


def _has_renamed_mode(node: ir.Node) -> bool:
    return node.op_type == "GridSample" and attribute(node, "mode") in _SAMPLING_MODES


def _has_older_form(node: ir.Node, opset: int) -> bool:
    try:
        old, new = _schema(node, _OPSET), _schema(node, opset)
    except onnx.defs.SchemaError:
        return False
    if old.since_version == new.since_version:
        return True
    if node.op_type in ("DFT", "OptionalGetElement", "OptionalHasElement"):  # Their inputs changed.
        return False
    return (len(node.inputs) <= old.max_input or _has_axes_input(node)) and all(
        attribute(node, name) not in _NEWER_VALUES
        if name in old.attributes
        else _changes_nothing(node, name, new)
        for name in node.attributes
    )


def _changes_nothing(node: ir.Node, name: str, schema: onnx.defs.OpSchema) -> bool:
    value, default = attribute(node, name), schema.attributes[name].default_value
    if name == "dilations":
        return set(value) == {1}
    if name == "num_outputs":  # An uneven Split has been given its sizes.
        return True
    return bool(default.type) and value == ir.serde.deserialize_attribute(default).value


def _schema(node: ir.Node, opset: int) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(node.op_type, opset)
