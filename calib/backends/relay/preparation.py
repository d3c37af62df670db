"""The graph that Relay's importer reads: with fixed shapes, rewrites and input checks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from calib.backends.relay import convolutions, misreads
from calib.backends.rewrites import (
    apply_rules,
    attention,
    attribute,
    convolution,
    deconvolution,
    differs,
    elementwise,
    expand,
    fourier,
    guards,
    indexing,
    normalisation,
    only,
    pooling,
    recurrent,
    reductions,
    refuse,
    roi_align,
    shapes,
    tables,
)
from calib.backends.rewrites.unrolling import unroll_control_flow
from calib.backends.rewrites.values import is_not_float32, operand
from calib.graph.editing import input_at
from calib.graph.operators import RULES, Trait
from calib.graph.storage import read_onnx


def _is_unusual_pooling(node: ir.Node) -> bool:
    """Whether this is anything but an undilated max or average pooling in up to three axes."""
    return (
        node.op_type == "LpPool"
        or len(node.outputs) > 1
        or len(attribute(node, "kernel_shape")) > 3
        or max(attribute(node, "dilations", [1])) > 1
        or attribute(node, "storage_order", 0)
    )


def _is_unusual_recurrence(node: ir.Node) -> bool:
    """Whether this cell differs from torch's, which are all that Relay unrolls correctly."""
    sequence_lengths, peepholes = input_at(node, 4), input_at(node, 7)
    return bool(
        sequence_lengths
        or peepholes
        or attribute(node, "direction") == "reverse"
        or differs(activations=None, clip=None, input_forget=0)(node)
        or (node.op_type == "GRU" and not attribute(node, "linear_before_reset"))
    )


def _is_shaped_by_an_input(node: ir.Node) -> bool:
    """Whether a model input gives the node's shape, so that the declared one cannot be trusted."""
    return operand(node).is_graph_input()


def _has_fixed_input(node: ir.Node) -> bool:
    shape = operand(node).shape
    return shape is not None and shape.is_static()


_EARLY = (
    # onnx 1.17 has no definition of these to write out.
    expand("CausalConvWithState", "LinearAttention", "RMSNormalization", "RotaryEmbedding"),
    expand("SwiGLU", "Swish"),
    # ONNX Runtime 1.23, against which builds are checked, leaves a row of length 0 unwritten.
    indexing.reverse_by_gathering.when(_has_fixed_input),
)
_LACKING = (
    *deconvolution.RULES,
    attention.spell_out_attention,
    convolution.deformable_by_sampling,
    convolution.explicit_deconvolution,
    convolutions.deconvolution_by_spreading,
    convolutions.volumes_group_by_group,
    expand("CenterCropPad", "GroupNormalization"),
    fourier.stft_by_matrix,
    indexing.cache_update_by_scattering,
    indexing.compress_by_gathering,
    indexing.fold_by_scattering,
    normalisation.spell_out_unit_norm,
    reductions.running_product_by_doubling,
)
_MISREAD = (
    convolution.explicit_convolution,
    elementwise.drop_nothing,
    elementwise.power_of_like_floats,
    elementwise.shift_out_every_bit,
    elementwise.stable_softplus,
    expand("CastLike", "LogSoftmax", "Mish", "PRelu", "ThresholdedRelu"),
    expand("Elu", "HardSigmoid", "HardSwish", "Selu", "Softsign").when(is_not_float32),
    expand("Gelu").when(differs(approximate="none")),
    expand("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
    fourier.dft_by_matrix,
    indexing.one_hot_by_comparing,
    indexing.reverse_by_gathering,
    indexing.unpool_by_scattering,
    misreads.clip_by_comparing,
    misreads.constant_as_initializer,
    misreads.mean_by_adding,
    misreads.nonnegative_new_axes,
    misreads.norm_of_each_channel,
    misreads.older_names_of_modes,
    misreads.product_of_matrices,
    misreads.slice_of_stated_axes,
    misreads.smallest_as_largest,
    misreads.sound_resize,
    misreads.triangle_by_masking,
    normalisation.spell_out_batch_norm,
    normalisation.spell_out_standardising,
    pooling.pooling_by_slices.when(_is_unusual_pooling),
    pooling.explicit_pooling,
    pooling.pooling_in_two_axes,
    recurrent.unroll.when(_is_unusual_recurrence),
    misreads.scalar_has_no_axes,
    reductions.reduce_some_axes,
    reductions.reduce_booleans_as_integers,
    reductions.stable_log_sum_exp,
    misreads.axes_as_attribute,
    roi_align.spell_out_roi_align,
    shapes.constant_eye,
    shapes.explicit_split,
    shapes.plain_pad,
    shapes.slice_within_bounds,
    shapes.space_to_depth_by_transposing.when(differs(mode="DCR")),
)
_REFUSED = (
    refuse("ConstantOfShape", because="its shape depends on the data").when(_is_shaped_by_an_input),
    misreads.refuse_narrow_types,
    only("DequantizeLinear", "QuantizeLinear", block_size=0),
    refuse("If", "Loop", because="the graph executor has no control flow that the data decides"),
    refuse(
        *("NonMaxSuppression", "NonZero", "Unique"),
        *("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"),  # Unless constant.
        because="its shape depends on the data",
    ),
    refuse(
        *(name for name, rule in RULES.items() if Trait.RANDOM in rule.traits),
        because="it would draw the same numbers at every run",
    ),
)
_GUARDS = (
    guards.guard_divisor,
    guards.guard_rows,
    guards.guard_indices,
    indexing.nonnegative_indices,
)
_RULES = (*_REFUSED, shapes.fold_empty_tensors, *tables.RULES, *_GUARDS, *_LACKING, *_MISREAD)


def respell_early(model: ir.Model) -> None:
    """Apply the rewrites that need a newer onnx or ONNX Runtime than Relay's Python may have."""
    operators = {op for rule in _EARLY for op in rule.operators}
    if any(node.op_type in operators for node in model.graph.all_nodes()):
        apply_rules(model, _EARLY, "Relay")


def prepare(path: Path, sizes: Mapping[str, Sequence[int]]) -> ir.Model:
    """The model for these input shapes. A node that a rule writes is named `source/part`."""
    model = ir.external_data.load_to_model(read_onnx(path))
    unroll_control_flow(model, "Relay", sizes)
    apply_rules(model, _RULES, "Relay", sizes)
    guards.guard_inputs(model.graph)
    return model
