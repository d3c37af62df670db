"""Formulas for the multiply-adds that one run of a node takes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx_ir as ir

SizeOf = Callable[[ir.Value | None], float]  # The number of values in a tensor.
Formula = Callable[[ir.Node, SizeOf], float]


class UnknownWorkError(Exception):
    """A node uses weights, but its multiply-adds cannot be counted."""


def dims(value: ir.Value | None) -> list[int | None]:
    """The value's sizes, with `None` for dynamic ones. Empty if even the rank is unknown."""
    shape = value and (value.shape if value.const_value is None else value.const_value.shape)
    return [size if isinstance(size, int) else None for size in shape or ()]


def product(sizes: Sequence[int | None]) -> int:
    if not sizes or None in sizes:
        raise UnknownWorkError
    return math.prod(size or 0 for size in sizes)


def convolution(node: ir.Node, size_of: SizeOf) -> float:
    """Output size (input size, if transposed) times the weights for one channel."""
    side = node.inputs[0] if node.op_type == "ConvTranspose" else node.outputs[0]
    return size_of(side) * product(dims(node.inputs[1])[1:])


def matrix_product(node: ir.Node, size_of: SizeOf) -> float:
    """Output size times the length of the reduced axis."""
    left, right = map(dims, node.inputs[:2])
    if len(right) == 2 and None not in right:  # Only a layer's input is sure to be measured.
        outputs = right[0] if node.attributes.get_int("transB", 0) else right[1]
        with suppress(UnknownWorkError):
            return size_of(node.inputs[0]) * product([outputs])
    shared = [
        *(left[:1] if node.attributes.get_int("transA", 0) else left[-1:]),
        *(right[-1:] if node.attributes.get_int("transB", 0) else right[-2:][:1]),
    ]
    return size_of(node.outputs[0]) * product([size for size in shared if size is not None][:1])


def recurrence(node: ir.Node, size_of: SizeOf) -> float:
    """Steps times the size of the input and recurrent weights."""
    weights, recurrent = map(dims, node.inputs[1:3])
    steps = size_of(node.inputs[0]) / product(weights[-1:])
    return steps * (product(weights) + product(recurrent))
