"""Keeping apart, in OpenVINO's own graph, the nodes that its optimiser would join wrongly."""

import math
from collections.abc import Callable, Collection, Iterator
from importlib import import_module
from typing import Any

import numpy as np

_ARITHMETIC = ("Add", "Divide", "Multiply", "Subtract")
_ELEMENTWISE = (*_ARITHMETIC, "Clamp", "Relu")
_ROUNDING = ("FakeQuantize", "Convert", "Subtract", "Multiply")  # What a Q/DQ pair is read as.
_SMALLEST_VECTOR = 16  # bytes
_LAYERS = ("Convolution", "GroupConvolution", "MatMul")


def prevent_faulty_fusions(model: Any) -> None:
    """Change the model in place. The faults are all in INT8, so a float model stays as it is."""
    nodes = model.get_ordered_ops()
    if not any(_is(node, "FakeQuantize") for node in nodes):
        return
    flat_layers = list(filter(_is_flat_layer, nodes))
    for node in nodes:
        if _is_extreme_before_rounding(node):
            _insert_after(node, _barrier)
        elif _scales_free_channels_before_rounding(node) or _is_tiny_average_before_rounding(node):
            _insert_after(node, _light_barrier)
        if _is(node, "AvgPool", "MaxPool") and _follows_product(node):
            # It puts off the scaling of the product's columns, as if they were the pool's channels.
            node.input(0).replace_source_output(_barrier(node.input_value(0)).output(0))
    if len(flat_layers) > 1:
        for layer in flat_layers:
            _give_third_axis(layer)
    model.validate_nodes_and_infer_types()


def _is_extreme_before_rounding(node: Any) -> bool:
    """Joined with the rounding, the reduction would keep its running extreme in 8 bits."""
    return _is(node, "ReduceMax", "ReduceMin") and _is_rounded_next(node)


def _scales_free_channels_before_rounding(node: Any) -> bool:
    """Joined with the rounding, constants along a second axis of unknown size go astray."""
    if not _is(node, *_ARITHMETIC) or (rank := node.get_output_partial_shape(0).rank).is_dynamic:
        return False
    second, operands = 1 - rank.get_length(), node.input_values()  # Counted from the end.
    for x, other in (operands, operands[::-1]):
        given, factors = list(x.get_partial_shape()), list(other.get_partial_shape())
        if _is(other.get_node(), "Constant") and 0 < -second <= min(len(given), len(factors)):
            is_spread = given[second].is_dynamic and factors[second].get_length() > 1
            return is_spread and _is_rounded_next(node, through=_ELEMENTWISE)
    return False


def _is_tiny_average_before_rounding(node: Any) -> bool:
    """A result that cannot fill a vector goes to a fallback kernel, which rounds it wrongly."""
    if not _is(node, "AvgPool") or (shape := node.get_output_partial_shape(0)).rank.is_dynamic:
        return False
    least = math.prod(size.get_length() for size in shape if size.is_static)
    return least < _SMALLEST_VECTOR and _is_rounded_next(node, through=_ELEMENTWISE)


def _follows_product(node: Any) -> bool:
    source = node.input_value(0).get_node()
    while _is(source, *_ELEMENTWISE):
        first, *others = (value.get_node() for value in source.input_values())
        source = others[0] if others and _is(first, "Constant") else first
    return _is(source, "MatMul")


def _is_flat_layer(node: Any) -> bool:
    if not _is(node, "MatMul"):
        return False
    rows, weights = (node.get_input_partial_shape(index) for index in (0, 1))
    return rows.rank.is_static and weights.is_static and len(rows) <= len(weights) == 2


def _give_third_axis(layer: Any) -> None:
    """With VNNI, OpenVINO joins a chain of dense layers into one kernel, which can return garbage.

    Its pass, TokenizeMLPSeqSnippets, takes only layers whose input has at most two axes. The
    fault needs fixed shapes, which a user may give the saved model later.
    """
    axes = list(range(3 - len(layer.get_input_partial_shape(0))))
    last, reader = layer, next(_readers_in_line(layer), None)
    if reader is not None and _is(reader, "Add") and _keeps_shape(reader, layer):
        last = reader  # The bias stays with its layer.
    # Right before the layer, the optimiser would take the axis away again.
    line = [layer]
    while not _is(line[0], "FakeQuantize"):
        source = line[0].input_value(0)
        if len(source.get_target_inputs()) > 1 or not _is(source.get_node(), *_ROUNDING):
            return  # A layer that is float, or whose input has other readers, is never joined.
        line.insert(0, source.get_node())
    line[0].input(0).replace_source_output(_ops().unsqueeze(line[0].input_value(0), axes).output(0))
    for node in (*line, last):
        node.validate_and_infer_types()
    _insert_after(last, lambda x: _ops().squeeze(x, axes))


def _keeps_shape(reader: Any, node: Any) -> bool:
    return reader.get_output_partial_shape(0) == node.get_output_partial_shape(0)


def _barrier(x: Any) -> Any:
    """A running sum over one element changes nothing, and nothing is joined with it."""
    return _ops().squeeze(_ops().cum_sum(_ops().unsqueeze(x, [0]), 0), [0])


def _light_barrier(x: Any) -> Any:
    """This costs less, since the rounding is joined with it, and so with nothing before it."""
    return _ops().maximum(x, np.float32(-np.inf))


def _insert_after(node: Any, make: Callable[[Any], Any]) -> None:
    old = node.output(0)
    readers, names = old.get_target_inputs(), old.get_names()
    new = make(old).output(0)
    old.set_names(set())
    new.set_names(names)
    for reader in readers:
        reader.replace_source_output(new)


def _is_rounded_next(node: Any, through: Collection[str] | None = None) -> bool:
    if node.get_output_element_type(0).get_type_name() != "f32":
        return False
    for reader in _readers_in_line(node):
        if _is(reader, "FakeQuantize"):
            return True
        if _is(reader, *_LAYERS) or (through is not None and not _is(reader, *through)):
            break
    return False


def _readers_in_line(node: Any) -> Iterator[Any]:
    """The nodes that could be joined to this one, each being the only reader of the last."""
    while len(readers := list(node.output(0).get_target_inputs())) == 1:
        yield (node := readers[0].get_node())


def _is(node: Any, *types: str) -> bool:
    return node.get_type_name() in types


def _ops() -> Any:
    return import_module("openvino.opset13")
