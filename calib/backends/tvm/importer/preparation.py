"""The ONNX graph that the importer reads: rewritten where TVM errs, and with input checks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from calib.backends.rewrites import (
    apply_rules,
    attention,
    attribute,
    convolution,
    differs,
    elementwise,
    expand,
    fourier,
    free_sizes,
    guards,
    indexing,
    normalisation,
    pooling,
    rank,
    recurrent,
    reductions,
    refuse,
    resize,
    roi_align,
    rotary,
    shapes,
)
from calib.backends.rewrites.rounded_state import drop_definitions
from calib.backends.rewrites.rules import Shapes, apply_rules_stepwise
from calib.backends.rewrites.unrolling import unroll_control_flow
from calib.backends.rewrites.values import array_of, is_not_float32, operand
from calib.backends.tvm.importer.converters import operators
from calib.backends.tvm.importer.counting import is_counting
from calib.backends.tvm.importer.recurrent import has_kernel, split_recurrence
from calib.backends.tvm.importer.resize import is_common_kind, is_common_resize
from calib.graph.editing import operator
from calib.signature import TensorSpec


def _is_unusual_pooling(node: ir.Node) -> bool:
    """Whether the pooling returns indices, has over three axes, or is a dilated average."""
    is_dilated = node.op_type != "MaxPool" and max(attribute(node, "dilations", [1])) > 1
    return len(node.outputs) > 1 or len(attribute(node, "kernel_shape")) > 3 or is_dilated


def _has_free_window(node: ir.Node) -> bool:
    """Whether it pools over dynamic sizes, with padding that does not depend on them."""
    shape = operand(node).shape
    is_free = shape is not None and not all(isinstance(size, int) for size in shape[2:])
    return is_free and not differs(auto_pad="NOTSET", count_include_pad=0)(node)


def _has_computed_pads(node: ir.Node) -> bool:
    return attribute(node, "mode", "constant") == "constant" and array_of(node.inputs[1]) is None


def _is_unusual_roi_align(node: ir.Node) -> bool:
    """Whether TVM gets this RoiAlign wrong, as it does with `half_pixel` or `max`."""
    is_shifted = attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
    return is_shifted or attribute(node, "mode") == "max"


def _is_unusual_rms_norm(node: ir.Node) -> bool:
    """Whether TVM's RMSNorm cannot take this node, as when it reduces over every axis."""
    axis = attribute(node, "axis", -1) % rank(node.inputs[0])
    return axis == 0 or normalisation.is_unusual_layer_norm(node)


def _defined_by_others() -> set[str]:
    """The operators that ONNX defines in terms of simpler ones."""
    schemas: Sequence[Any] = onnx.defs.get_all_schemas()
    return {x.name for x in schemas if x.has_function or x.has_context_dependent_function}


_LACKING = (
    attention.spell_out_attention,
    convolution.deformable_by_sampling,
    fourier.dft_by_matrix,
    fourier.stft_by_matrix,
    indexing.cache_update_by_scattering,
    indexing.fold_by_scattering,
    indexing.reverse_by_gathering,
    normalisation.spell_out_unit_norm,
    split_recurrence.when(has_kernel),
    recurrent.unroll,
    reductions.running_product_by_doubling,
    rotary.spell_out_rotation,
    refuse("Loop", because="the data decides how often it runs"),
    expand(*_defined_by_others() - operators()),
)
_MISREAD = (
    convolution.explicit_convolution,
    convolution.explicit_deconvolution,
    elementwise.drop_nothing,
    elementwise.infinity_by_comparing,
    elementwise.power_of_like_floats,
    elementwise.shift_out_every_bit,
    elementwise.small_power_by_multiplying,
    expand("Elu", "Selu").when(is_not_float32),
    expand("ThresholdedRelu"),
    expand("RMSNormalization").when(_is_unusual_rms_norm),
    indexing.compress_by_gathering,
    indexing.one_hot_by_comparing,
    indexing.unpool_by_scattering,
    normalisation.spell_out_batch_norm.when(differs(training_mode=0)),
    normalisation.spell_out_layer_norm.when(normalisation.is_unusual_layer_norm),
    normalisation.spell_out_standardising,
    pooling.pooling_by_slices.when(_is_unusual_pooling),
    pooling.pad_for_the_last_window.when(_has_free_window),
    pooling.explicit_pooling.when(lambda node: not _has_free_window(node)),
    reductions.reduce_some_axes,
    reductions.reduce_booleans_as_integers,
    reductions.stable_log_sum_exp,
    roi_align.spell_out_roi_align.when(_is_unusual_roi_align),
    shapes.constant_eye,
    shapes.expand_to_whole_shape,
    shapes.explicit_split,
    shapes.fill_by_expanding,
    shapes.flatten_before_unique,
    shapes.slice_within_bounds,
    shapes.space_to_depth_by_transposing.when(differs(mode="DCR")),
)
_GUARDS = (
    guards.guard_divisor,
    guards.guard_regions,
    guards.guard_indices,
    indexing.nonnegative_indices,
)
_RULES = (shapes.fold_empty_tensors, guards.guard_rows, *_LACKING, *_MISREAD, *_GUARDS)
# With symbolic sizes, the importer pads by widths that are computed from them.
_FIXED_PAD = shapes.plain_pad.when(lambda node: not _has_computed_pads(node))


def prepare(graph: Path, inputs: Sequence[TensorSpec]) -> ir.Model:
    """Load and rewrite the graph for inputs of fixed shapes."""
    model = _load(graph)
    sizes = {spec.name: tuple(map(int, spec.shape or ())) for spec in inputs}
    _forget_empty_axes(model.graph)
    unroll_control_flow(model, "TVM", sizes)
    rare_resize = resize.resize_by_tables.when(lambda node: not is_common_resize(node))
    pad = _FIXED_PAD if is_counting(model.graph) else shapes.plain_pad
    apply_rules(model, (*_RULES, rare_resize, pad), "TVM", sizes)
    guards.guard_inputs(model.graph)
    return model


def prepare_stepwise(graph: Path, sizes: Shapes) -> tuple[ir.Model, Iterator[ir.Node]]:
    """Load the graph for dynamic sizes, with an iterator that rewrites it node by node.

    ONNX's shape inference loses track of such sizes, so the importer notes them as it goes.
    """
    model = _load(graph)
    for value in model.graph.inputs:
        value.shape = ir.Shape(sizes[str(value.name)])
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None  # An exporter may have noted the sizes of its example.
    unroll_control_flow(model, "TVM", sizes)
    guards.guard_inputs(model.graph)
    rare_resize = resize.resize_by_tables.when(lambda node: not is_common_kind(node))
    rules = (free_sizes.pad_before_striding, free_sizes.split_by_slicing, *_RULES)
    return model, apply_rules_stepwise(model, (*rules, rare_resize, _FIXED_PAD), "TVM", sizes)


def _load(graph: Path) -> ir.Model:
    model = ir.load(graph)
    _make_rounding_standard(model.graph)
    drop_definitions(model)
    return model


def _forget_empty_axes(graph: ir.Graph) -> None:
    """Forget declared sizes of 0, which may only describe the exporter's example."""
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and 0 in value.shape:
                value.shape = ir.Shape(None if size == 0 else size for size in value.shape)


def _make_rounding_standard(graph: ir.Graph) -> None:
    """Move 16-bit Q/DQ from `com.microsoft` to ONNX's domain, so that shapes can be inferred."""
    for node in graph.all_nodes():
        if operator(node) in ("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"):
            node.domain = ""
