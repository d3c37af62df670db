"""Raising a graph's opset to one that has 4-bit or 8-bit float types.

ONNX's converter copies the model, and stops at operators that have not changed. Between opsets 13
and 21 only the few below changed their meaning, so they are rewritten in place.
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from calib.errors import ModelError
from calib.graph.editing import Editor, constant, input_at, operator

FLOAT8_OPSET, BLOCKS_OPSET = 19, 21


def raise_opset(model: ir.Model, opset: int) -> None:
    """Raise the model's opset in place. Nodes and tensors keep their names."""
    old = model.opset_imports[""]
    if old < opset:
        editor = Editor(model.graph)
        for node in list(model.graph.all_nodes()):
            changed_in, respell = _CHANGES.get(operator(node), (0, None))
            if respell and old < changed_in <= opset:
                respell(editor, node)
        model.opset_imports[""] = opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)


def _set_input(editor: Editor, node: ir.Node, index: int, array: np.ndarray) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, editor.constant(f"{node.name}_input_{index}", array))


def _reduction(editor: Editor, node: ir.Node) -> None:
    if (axes := node.attributes.pop("axes", None)) is not None:
        _set_input(editor, node, 1, np.array(axes.value, np.int64))


def _split(editor: Editor, node: ir.Node) -> None:
    if input_at(node, 1) is None:
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))


def _fourier(editor: Editor, node: ir.Node) -> None:
    _set_input(editor, node, 2, np.array(node.attributes.get_int("axis", 1), np.int64))
    node.attributes.pop("axis", None)


def _grid_sample(editor: Editor, node: ir.Node) -> None:
    mode = node.attributes.get_string("mode", "bilinear")
    node.attributes.add(ir.AttrString("mode", mode.removeprefix("bi")))


def _roi_align(editor: Editor, node: ir.Node) -> None:
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))


def _group_normalisation(editor: Editor, node: ir.Node) -> None:
    """Repeat the scale and bias, which opset 21 has per channel instead of per group."""
    shape = node.inputs[0].shape if node.inputs[0] else None
    channels = shape[1] if shape else None
    for index in (1, 2):
        values = constant(node.inputs[index])
        if values is None or not isinstance(channels, int):
            raise ModelError(f"{node.name!r} has no form in opset 21; export the model at that one")
        _set_input(editor, node, index, values.repeat(channels // len(values)))


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_CHANGES: dict[str, tuple[int, Callable[[Editor, ir.Node], None]]] = {
    "RoiAlign": (16, _roi_align),
    **{f"Reduce{kind}": (18, _reduction) for kind in _REDUCTIONS},
    "Split": (18, _split),
    "DFT": (20, _fourier),
    "GridSample": (20, _grid_sample),
    "GroupNormalization": (21, _group_normalisation),
}
