"""Rewrites for the nodes that OpenVINO lacks or gets wrong."""

import numpy as np
import onnx_ir as ir

from calib.backends.openvino.attention import GROUPED_HEADS
from calib.backends.rewrites import Builder, attribute, differs, expand, known, rewrites
from calib.backends.rewrites.attention import spell_out_attention
from calib.backends.rewrites.convolution import explicit_convolution, explicit_deconvolution
from calib.backends.rewrites.elementwise import drop_nothing, shift_out_every_bit
from calib.backends.rewrites.fourier import AXIS_AS_INPUT, dft_axis, dft_by_matrix
from calib.backends.rewrites.indexing import fold_by_scattering
from calib.backends.rewrites.pooling import average_without_padding, no_window_in_the_padding
from calib.backends.rewrites.recurrent import unroll
from calib.backends.rewrites.reductions import running_product_by_doubling
from calib.backends.rewrites.resize import resize_by_tables
from calib.backends.rewrites.rules import Replacement
from calib.backends.rewrites.shapes import (
    plain_pad,
    space_to_depth_by_transposing,
)
from calib.backends.rewrites.values import array_of, operand, rank
from calib.graph.editing import input_at, made_by

_PEEPHOLES = 7


@rewrites("DFT")
def _whole_dft_along_the_second_axis(node: ir.Node, build: Builder) -> Replacement:
    """OpenVINO transforms only the second axis, and gives a one-sided result the wrong shape."""
    x, axis = operand(node), dft_axis(node, build.opset)
    inverse, onesided = attribute(node, "inverse", 0), attribute(node, "onesided")
    if inverse and onesided:
        return dft_by_matrix.rewrite(node, build)
    if axis == 1 and not onesided:
        return None
    order = list(range(rank(x)))
    order[1], order[axis] = axis, 1
    operands = [build.Transpose(x, perm=order), input_at(node, 1)]
    if build.opset >= AXIS_AS_INPUT:
        operands.append(build.constant(np.int64(1)))
    y = build.DFT(*operands, inverse=inverse)
    if onesided:
        kept = build.Add(build.Div(build.size(y, 1), 2), 1)
        y = build.Slice(y, [0], build.Unsqueeze(kept, [0]), [1])
    return build.Transpose(y, perm=order)


@rewrites("NonMaxSuppression")
def _keep_boxes_at_the_threshold(node: ir.Node, build: Builder) -> None:
    """Raise the threshold slightly, since OpenVINO drops a box whose overlap equals it."""
    if (threshold := array_of(input_at(node, 3))) is not None:
        node.replace_input_with(3, build.constant(np.nextafter(threshold, np.float32(2))))


@rewrites("Unique")
def _unique_by_sorting(node: ir.Node, build: Builder) -> list[ir.Value]:
    """Derive an unsorted Unique from a sorted one.

    OpenVINO's is wrong unless all outputs are used.
    """
    axis = attribute(node, "axis")
    values, firsts, inverse, counts = build.several(4, "Unique", operand(node), axis=axis)
    firsts, order = build.several(2, "TopK", firsts, build.Shape(firsts), largest=0)
    _, places = build.several(2, "TopK", order, build.Shape(order), largest=0)
    values = build.Gather(values, order, axis=axis or 0)
    return [values, firsts, build.Gather(places, inverse), build.Gather(counts, order)]


@rewrites("Mod")
def _exact_remainder(node: ir.Node, build: Builder) -> ir.Value | None:
    x, divisor = operand(node), operand(node, 1)
    if x.dtype in (ir.DataType.INT32, ir.DataType.INT64):
        # OpenVINO divides integers in float32, exact to 24 bits, so reduce the dividend first.
        near = build.Sub(x, build.Mul(build.Div(x, divisor), divisor))
        return None if attribute(node, "fmod") else build.Mod(near, divisor)
    if attribute(node, "fmod") or x.dtype is None or not x.dtype.is_floating_point():
        return None
    rest = build.Mod(x, divisor, fmod=1)  # OpenVINO has only `fmod` for floats.
    is_opposed = build.Less(build.Mul(build.Sign(rest), divisor), 0)
    return build.Where(is_opposed, build.Add(rest, divisor), rest)


@rewrites("Add", "Mul", "Sub")
def _wrap_around(node: ir.Node, build: Builder) -> ir.Value | None:
    """Make 8-bit and 16-bit integers wrap around on overflow, where OpenVINO saturates."""
    dtype = operand(node).dtype
    if dtype is None or not dtype.is_integer() or dtype.bitwidth > 16:
        return None
    operands = (build.cast(operand(node, index), ir.DataType.INT32) for index in (0, 1))
    wide = build.op(node.op_type, *operands)
    wrapped = build.Mod(build.Sub(wide, dtype.min), 2**dtype.bitwidth)
    return build.cast(build.Add(wrapped, dtype.min), dtype)


@rewrites("ReduceMax", "ReduceMin")
def _infinity_for_no_elements(node: ir.Node, build: Builder) -> ir.Value | None:
    """Give an infinity for an empty axis, where OpenVINO gives the largest finite number."""
    x, axes = operand(node), attribute(node, "axes", array_of(input_at(node, 1)))
    if x.shape is None or x.dtype is None or not x.dtype.is_floating_point():
        return None
    sizes = x.shape if axes is None else [x.shape[int(axis)] for axis in axes]
    if all(isinstance(size, int) and size for size in sizes):
        return None
    extreme = build.op(node.op_type, *node.inputs, **node.attributes)
    infinity = -np.inf if node.op_type == "ReduceMax" else np.inf
    return build.Where(build.Equal(build.Size(x), 0), infinity, extreme)


@rewrites("GlobalAveragePool", "GlobalMaxPool")
def _name_the_pooled_axis(node: ir.Node, build: Builder) -> ir.Value | None:
    """Write 1-D global pooling as a reduction with a constant axis, which fusions.py must know."""
    if len(operand(node).shape or ()) != 3:
        return None
    reduction = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
    return build.reduce(reduction, operand(node), [2])


@rewrites("Conv")
def _drop_a_bias_of_zeros(node: ir.Node, build: Builder) -> None:
    """Drop an all-zero bias now, as OpenVINO would later, so that fusions.py sees none."""
    rounding = made_by(input_at(node, 2), "DequantizeLinear")
    if rounding is not None and not known(rounding, 0).any():
        node.resize_inputs(2)


@rewrites("Range")
def _count_down_no_further_than_the_start(node: ir.Node, build: Builder) -> None:
    """Make a falling Range empty if its limit is above its start, which OpenVINO does not."""
    if (step := array_of(node.inputs[2])) is not None and step < 0:
        node.replace_input_with(1, build.Min(*node.inputs[:2]))


@rewrites("AveragePool", "Conv")
def _pad_with_the_zero_point(node: ir.Node, build: Builder) -> None:
    """Pad 8-bit values with the zero-point before the node, where OpenVINO's padding is wrong."""
    rounding, pads = made_by(node.inputs[0], "DequantizeLinear"), attribute(node, "pads", [])
    if rounding is not None and any(pads):
        integers, scale, zero_point = rounding.inputs
        before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        padded = build.Pad(integers, [0, 0, *before, 0, 0, *after], zero_point)
        node.replace_input_with(0, build.DequantizeLinear(padded, scale, zero_point))
        del node.attributes["pads"]


@rewrites("AveragePool")
def _average_in_float(node: ir.Node, build: Builder) -> None:
    """Keep a padded average in float, so that it is not quantized before it is corrected."""
    is_padded = any(attribute(node, "pads", [])) or _has_implied_padding(node)
    if is_padded and made_by(node.inputs[0], "DequantizeLinear"):
        node.replace_input_with(0, build.Max(-np.inf, operand(node)))


def _is_grouped_int8_volume(node: ir.Node) -> bool:
    weights, groups = made_by(node.inputs[1], "DequantizeLinear"), attribute(node, "group", 1)
    shape = tuple(operand(weights).shape or ()) if weights else ()
    is_depthwise = shape[:2] == (groups, 1)
    return len(shape) == 5 and groups > 1 and not is_depthwise


def _is_unusual_resize(node: ir.Node) -> bool:
    coordinates = attribute(node, "coordinate_transformation_mode")
    return coordinates in ("half_pixel_symmetric", "tf_crop_and_resize") or bool(
        differs(antialias=0, exclude_outside=0, keep_aspect_ratio_policy="stretch")(node)
    )


def _is_unusual_pad(node: ir.Node) -> bool:
    pads = array_of(node.inputs[1])
    return attribute(node, "mode") == "wrap" or (pads is not None and pads.min() < 0)


def _is_unusual_recurrence(node: ir.Node) -> bool:
    activations = {name.lower() for name in attribute(node, "activations", [])}
    return (
        input_at(node, _PEEPHOLES) is not None
        or attribute(node, "input_forget", 0)
        or not activations <= {"relu", "sigmoid", "tanh"}
    )


@rewrites("Conv")
def _keep_apart_from_a_pad(node: ir.Node, build: Builder) -> None:
    """Separate a convolution from a Pad. Fused, it would lose its own `auto_pad`."""
    if made_by(node.inputs[0], "Pad"):
        node.replace_input_with(0, build.Max(-np.inf, operand(node)))


def _has_implied_padding(node: ir.Node) -> bool:
    return "output_shape" in node.attributes or attribute(node, "auto_pad", "").startswith("SAME")


def _is_not_planar(node: ir.Node) -> bool:
    image = operand(node, 1).shape
    return image is not None and image[0] != 2


def _rounds_down(node: ir.Node) -> bool:
    return not attribute(node, "ceil_mode")


_COUNTS_PADDING = differs(count_include_pad=0)
RULES = (
    # In 8 bits OpenVINO pads with the integer 0, and not with the zero-point.
    _pad_with_the_zero_point.on("AveragePool").when(_COUNTS_PADDING).when(_rounds_down),
    _average_in_float.when(_COUNTS_PADDING),
    average_without_padding,
    no_window_in_the_padding,
    resize_by_tables.when(_is_unusual_resize),
    plain_pad.when(_is_unusual_pad),
    spell_out_attention.when(differs(left_window_size=-1, right_window_size=-1)),
    *GROUPED_HEADS,
    unroll.when(_is_unusual_recurrence),
    explicit_deconvolution.when(_has_implied_padding),
    _keep_apart_from_a_pad.when(_has_implied_padding),
    # Its INT8 kernel for grouped 3-D convolutions gets the zero-point wrong in the padding.
    explicit_convolution.when(_is_grouped_int8_volume).when(_has_implied_padding),
    _pad_with_the_zero_point.on("Conv").when(_is_grouped_int8_volume),
    _whole_dft_along_the_second_axis,
    _keep_boxes_at_the_threshold,
    _unique_by_sorting.when(differs(sorted=1)),
    _exact_remainder,
    shift_out_every_bit,
    _name_the_pooled_axis,
    _drop_a_bias_of_zeros,
    _wrap_around,
    _count_down_no_further_than_the_start,
    _infinity_for_no_elements,
    drop_nothing.when(lambda node: array_of(input_at(node, 2))),
    space_to_depth_by_transposing.when(differs(mode="DCR")),
    fold_by_scattering.when(_is_not_planar),
    running_product_by_doubling,
    expand("CausalConvWithState", "LinearAttention"),
)
