"""Tensors as stacks of matrices, which kernels read in whatever layout they have."""

import math

from calib.backends.tvm.kernels.matrices import Layout
from calib.backends.tvm.passes.tensors import Order, Tensor
from calib.backends.tvm.sizes import Size, Sizes


def broadcasts(shape: Sizes | None, whole: Sizes) -> bool:
    if shape is None or len(shape) > len(whole):
        return False
    return all(size in (1, wanted) for size, wanted in zip(shape[::-1], whole[::-1], strict=False))


def innermost(x: Tensor, axis: int) -> Order:
    """The tensor's own layout, but with this axis last if it has it."""
    return tuple(sorted(x.order, key=lambda each: each == x.rank + axis))


def layout_of(shape: Sizes, order: Order, rank: int, sharing: int = 1) -> Layout:
    strides: list[Size] = [0] * len(shape)
    for position, axis in enumerate(order):
        if shape[axis] != 1:
            strides[axis] = math.prod(shape[inner] for inner in order[position + 1 :])
    return Layout(math.prod(shape), (*[0] * (rank - len(shape)), *strides), sharing)
