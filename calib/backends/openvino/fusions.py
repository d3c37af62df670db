"""Separating, in OpenVINO's own graph, the nodes that its optimiser would fuse wrongly."""

import math
from collections.abc import Collection
from itertools import chain, takewhile
from typing import Any

import numpy as np

from calib.backends.openvino.nodes import (
    insert_after,
    is_constant,
    is_one_of,
    operators,
    readers_in_line,
    readers_of,
    sources_in_line,
    variable_inputs,
)

_ARITHMETIC = ("Add", "Divide", "Multiply", "Subtract")
_SCALINGS = ("Divide", "Multiply")
_ELEMENTWISE = (*_ARITHMETIC, "Clamp", "Relu")
_ROUNDING = ("FakeQuantize", "Convert", "Subtract", "Multiply")  # What a Q/DQ pair is read as.
_SMALLEST_VECTOR = 16  # In bytes.
_MOVES = ("Reshape", "Squeeze", "Transpose", "Unsqueeze")
_POOLS = ("AvgPool", "MaxPool")
_REDUCTIONS = tuple(f"Reduce{kind}" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum"))
_LAYERS = ("Convolution", "GroupConvolution", "MatMul")


def prevent_faulty_fusions(model: Any) -> None:
    """Insert no-op nodes, in place, wherever OpenVINO would make a faulty fusion."""
    for node in filter(_is_flat_reduction, model.get_ordered_ops()):
        _reduce_in_four_axes(node)
    nodes = model.get_ordered_ops()
    if not any(is_one_of(node, "FakeQuantize") for node in nodes):
        return  # The other faults are all in INT8.
    flat_layers = list(filter(_is_flat_layer, nodes))
    for node in nodes:
        if _is_extreme_before_rounding(node):
            insert_after(node, _barrier)
        elif (
            _is_unbiased_fork(node)
            or _scales_free_channels_before_rounding(node)
            or _flips_signs_before_rounding(node)
            or _joins_rows_before_product(node)
            or _is_tiny_average_before_rounding(node)
        ):
            insert_after(node, _light_barrier)
        if is_one_of(node, *_POOLS, "Interpolate") and _follows_product(node):
            # OpenVINO would scale the product's columns later, as if they were channels.
            node.input(0).replace_source_output(_barrier(node.input_value(0)).output(0))
        if is_one_of(node, "MVN") and _follows_unbiased_layer(node):
            # OpenVINO would drop the layer's scales, which is wrong because of the epsilon.
            node.input(0).replace_source_output(_light_barrier(node.input_value(0)).output(0))
    if len(flat_layers) > 1:
        for layer in flat_layers:
            _give_third_axis(layer)
    for node in filter(_is_bias_shaped_at_run_time, nodes):
        shape = np.array(list(node.get_output_shape(0)), np.int64)
        node.input(1).replace_source_output(operators().constant(shape).output(0))
    model.validate_nodes_and_infer_types()


def _is_bias_shaped_at_run_time(node: Any) -> bool:
    """Whether this reshapes a constant to a known shape, which it nevertheless computes.

    The importer does that to a convolution's bias. If the model reads its input's shape too, as
    DETR does, OpenVINO would drop the bias.
    """
    return (
        is_one_of(node, "Reshape")
        and node.get_output_partial_shape(0).is_static
        and is_one_of(node.input_value(1).get_node(), "Concat")
        and is_constant(node.input_value(0).get_node())
    )


def _is_flat_reduction(node: Any) -> bool:
    """Whether this reduction has under four axes, and may meet per-channel constants.

    OpenVINO would apply those per sample, and also moves them from before the reduction to after
    it. A normalisation without any is left alone, since the optimiser must recognise it to make it
    fast.
    """
    if not is_one_of(node, *_REDUCTIONS):
        return False
    if not is_one_of(node.input_value(1).get_node(), "Constant"):
        return False
    if (rank := node.get_input_partial_shape(0).rank).is_dynamic or not 1 < rank.get_length() < 4:
        return False
    before = sources_in_line(node, through=(*_ELEMENTWISE, *_POOLS, *_MOVES, *_REDUCTIONS))
    after = takewhile(_could_be_joined, readers_in_line(node))
    return not _normalises(node) or any(map(_has_factors, chain(before, after)))


def _normalises(reduction: Any) -> bool:
    """Whether the reduction looks like a normalisation's mean or divisor."""
    for reader in readers_in_line(reduction):
        if not is_one_of(reader, *_ARITHMETIC, "Clamp", "Maximum", "Power", "Sqrt"):
            return False
        if len(variable_inputs(reader)) > 1:
            break
    return reduction.get_attributes()["keep_dims"]


def _could_be_joined(reader: Any) -> bool:
    return len(variable_inputs(reader)) == 1 and not is_one_of(reader, *_LAYERS)


def _has_factors(node: Any) -> bool:
    if not is_one_of(node, *_ARITHMETIC):
        return is_one_of(node, "BatchNormInference", "Convolution", "GroupConvolution", "PRelu")
    shapes = [
        each.get_partial_shape() for each in node.input_values() if is_constant(each.get_node())
    ]
    return any(shape.is_dynamic or math.prod(shape.to_shape()) > 1 for shape in shapes)


def _reduce_in_four_axes(node: Any) -> None:
    """Give the reduction's input four axes, and reduce the new ones too so that they are kept."""
    rank = len(node.get_input_partial_shape(0))
    given = [int(axis) % rank for axis in node.input_value(1).get_node().get_vector()]
    added = list(range(rank, 4))
    dropped = added if node.get_attributes()["keep_dims"] else given + added
    source = node.input_value(0)
    if source.get_element_type().get_type_name() == "f32":
        source = _light_barrier(source)  # OpenVINO cannot move INT8 scales past new axes.
    lifted = operators().unsqueeze(source, added)
    axes = operators().constant(np.array(given + added, np.int64))
    node.input(0).replace_source_output(lifted.output(0))
    node.input(1).replace_source_output(axes.output(0))
    node.set_attribute("keep_dims", True)
    node.validate_and_infer_types()
    insert_after(node, lambda x: operators().squeeze(x, dropped))


def _is_unbiased_fork(node: Any) -> bool:
    """Whether this is a convolution with no bias and several consumers.

    OpenVINO would give each consumer its own scaling, and fuse them all into the convolution.
    """
    if node.get_output_size() != 1 or len(readers_of(node)) < 2:
        return False
    line = [node]
    if is_one_of(node, *_SCALINGS):
        line += sources_in_line(node, through=_SCALINGS)
    return is_one_of(line[-1], "Convolution", "GroupConvolution")


def _is_extreme_before_rounding(node: Any) -> bool:
    """Whether this max or min is quantized next. Fused, it would accumulate in 8 bits."""
    return is_one_of(node, "ReduceMax", "ReduceMin") and _is_rounded_next(node)


def _scales_free_channels_before_rounding(node: Any) -> bool:
    """Whether constants along a dynamic second axis precede quantization, which misplaces them."""
    if (
        not is_one_of(node, *_ARITHMETIC)
        or (rank := node.get_output_partial_shape(0).rank).is_dynamic
    ):
        return False
    second, operands = 1 - rank.get_length(), node.input_values()  # Counted from the end.
    for x, other in (operands, operands[::-1]):
        given, factors = list(x.get_partial_shape()), list(other.get_partial_shape())
        if is_one_of(other.get_node(), "Constant") and 0 < -second <= min(len(given), len(factors)):
            is_spread = given[second].is_dynamic and factors[second].get_length() > 1
            return is_spread and _is_rounded_next(node, through=_ELEMENTWISE)
    return False


def _flips_signs_before_rounding(node: Any) -> bool:
    """Whether a negative factor precedes quantization. Fused, it would swap the range's ends."""
    if not is_one_of(node, *_SCALINGS):
        return False
    sources = [value.get_node() for value in node.input_values()]
    factors = [source.data for source in sources if is_one_of(source, "Constant")]
    is_negative = any((each < 0).any() for each in factors)
    return is_negative and _is_rounded_next(node, through=(*_ELEMENTWISE, *_MOVES))


def _is_tiny_average_before_rounding(node: Any) -> bool:
    """Whether a quantized average is under one vector, and so gets a faulty fallback kernel."""
    if (
        not is_one_of(node, "AvgPool")
        or (shape := node.get_output_partial_shape(0)).rank.is_dynamic
    ):
        return False
    least = math.prod(size.get_length() for size in shape if size.is_static)
    return least < _SMALLEST_VECTOR and _is_rounded_next(node, through=_ELEMENTWISE)


def _joins_rows_before_product(node: Any) -> bool:
    """Whether a Concat feeds an INT8 MatMul, which cannot take the parts' different scales."""
    if not is_one_of(node, "Concat") or not _is_rounded_next(node, through=_ELEMENTWISE):
        return False
    rank = node.get_output_partial_shape(0).rank
    beyond = (each for each in readers_in_line(node) if not is_one_of(each, *_ROUNDING, "Relu"))
    last = next(beyond, None)
    return (
        last is not None
        and is_one_of(last, "MatMul")
        and (rank.is_dynamic or rank.get_length() > 2)
    )


def _follows_product(node: Any) -> bool:
    return any(
        is_one_of(source, "MatMul") for source in sources_in_line(node, through=_ELEMENTWISE)
    )


def _follows_unbiased_layer(node: Any) -> bool:
    through = (*_SCALINGS, *_POOLS, *_MOVES, "Relu")
    return any(is_one_of(source, *_LAYERS) for source in sources_in_line(node, through))


def _is_flat_layer(node: Any) -> bool:
    if not is_one_of(node, "MatMul"):
        return False
    rows, weights = (node.get_input_partial_shape(index) for index in (0, 1))
    return rows.rank.is_static and weights.is_static and len(rows) <= len(weights) == 2


def _give_third_axis(layer: Any) -> None:
    """Give a dense layer's input a third axis, to keep it out of a faulty fusion.

    With VNNI, the pass TokenizeMLPSeqSnippets fuses chains of two-axis dense layers into one kernel
    that can return garbage. That needs fixed shapes, which a user may set on the saved model later.
    """
    axes = list(range(3 - len(layer.get_input_partial_shape(0))))
    last, reader = layer, next(readers_in_line(layer), None)
    if reader is not None and is_one_of(reader, "Add") and _keeps_shape(reader, layer):
        last = reader  # The bias stays with its layer.
    # Add the axis before the quantization. Right before the layer, it would be optimised away.
    line = [layer]
    while not is_one_of(line[0], "FakeQuantize"):
        source = line[0].input_value(0)
        if len(source.get_target_inputs()) > 1 or not is_one_of(source.get_node(), *_ROUNDING):
            return  # A layer that is float, or whose input has other readers, is never joined.
        line.insert(0, source.get_node())
    line[0].input(0).replace_source_output(
        operators().unsqueeze(line[0].input_value(0), axes).output(0)
    )
    for node in (*line, last):
        node.validate_and_infer_types()
    insert_after(last, lambda x: operators().squeeze(x, axes))


def _keeps_shape(reader: Any, node: Any) -> bool:
    return reader.get_output_partial_shape(0) == node.get_output_partial_shape(0)


def _barrier(x: Any) -> Any:
    """A no-op that nothing fuses with: a cumulative sum over one element."""
    return operators().squeeze(operators().cum_sum(operators().unsqueeze(x, [0]), 0), [0])


def _light_barrier(x: Any) -> Any:
    """A cheaper no-op, `max(-inf, x)`.

    Quantization fuses with it, instead of with what precedes.
    """
    return operators().maximum(np.float32(-np.inf), x)


def _is_rounded_next(node: Any, through: Collection[str] | None = None) -> bool:
    if node.get_output_element_type(0).get_type_name() != "f32":
        return False
    for reader in readers_in_line(node):
        if is_one_of(reader, "FakeQuantize"):
            return True
        if is_one_of(reader, *_LAYERS) or (through is not None and not is_one_of(reader, *through)):
            break
    return False
