"""The nodes that ONNX Runtime gets wrong or lacks, once they stand among Q/DQ pairs."""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.pooling import (
    average_without_padding,
    no_window_in_the_padding,
    pooling_by_slices,
)
from calib.backends.rewrites.resize import resize_by_tables
from calib.backends.rewrites.rules import apply_rules, differs, rewrites
from calib.backends.rewrites.values import array_of, attribute, operand, rank
from calib.graph.editing import input_at
from calib.graph.session import use_known_quantizers


@rewrites("AveragePool")
def _dilated_average_in_float(node: ir.Node, build: Builder) -> ir.Value | None:
    """Negate around a dilated average, to keep it from the integer kernel, which lacks that."""
    if "dilations" not in node.attributes:
        return None
    if not _is_dilated(node):
        del node.attributes["dilations"]
        return None
    return build.Neg(build.AveragePool(build.Neg(operand(node)), **node.attributes))


@rewrites("Pad")
def _pad_every_axis(node: ir.Node, build: Builder) -> None:
    """Give pads for every axis, since ONNX Runtime ignores `axes` when it changes the layout."""
    pads, axes = array_of(node.inputs[1]), array_of(input_at(node, 3))
    if pads is not None and axes is not None:
        widths = np.zeros((2, rank(operand(node))), np.int64)
        widths[:, axes] = pads.reshape(2, -1)
        node.replace_input_with(1, build.constant(widths.ravel()))
        node.resize_inputs(3)


def _is_ranked(node: ir.Node) -> bool:
    return operand(node).shape is not None


def _breaks_in_another_layout(node: ir.Node) -> bool:
    """Whether this Resize breaks when ONNX Runtime makes it channels-last near an integer Conv."""
    return "axes" in node.attributes or attribute(node, "mode") == "cubic"


def _is_dilated(node: ir.Node) -> bool:
    return max(attribute(node, "dilations", [1])) > 1


def _has_fixed_image(node: ir.Node) -> bool:
    shape = operand(node).shape
    return shape is not None and all(isinstance(size, int) for size in shape[2:])


_ROUNDS_UP = differs(ceil_mode=0)
_RULES = (
    # The integer kernel wrongly counts the part of a window that is beyond the padding.
    average_without_padding.when(_ROUNDS_UP),
    # ONNX Runtime would infer one more window than it computes. The first rule fixes that with more
    # padding, which for a dilated pooling may exceed the kernel and be refused, so the second
    # slices.
    no_window_in_the_padding.when(lambda node: not _is_dilated(node)),
    pooling_by_slices.when(_ROUNDS_UP).when(_is_dilated).when(_has_fixed_image),
    _dilated_average_in_float,
    _pad_every_axis.when(_is_ranked),
    resize_by_tables.when(_is_ranked).when(_breaks_in_another_layout),
)


def avoid_misreads(model: ir.Model) -> None:
    """Apply the rewrites in place. Tensors keep their names."""
    apply_rules(model, _RULES, "ONNX Runtime")
    use_known_quantizers(model)
