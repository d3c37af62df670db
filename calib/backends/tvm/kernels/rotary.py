"""Rotary position embedding: feature `i` of a head's first half turns with that of its second."""

import math

from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.matrices import Layout, Matrices, unravel
from calib.backends.tvm.kernels.program import Program
from calib.backends.tvm.kernels.spans import each_row, spans
from calib.backends.tvm.sizes import Sizes

_LANES = 32


def build_rotary(shape: Sizes, layouts: list[Layout], angles: int) -> Kernel:
    """Called as `function(x, cosines, sines, output)`, on flat tensors with contiguous features.

    There are `angles` for a row: one for each feature, or one for each pair.
    """
    program, half = Program(), int(shape[-1]) // 2
    names = ("x", "cosines", "sines", "output")
    x, cosines, sines, output = tensors = [
        Matrices.declare(program, name, layout) for name, layout in zip(names, layouts, strict=True)
    ]
    for row in each_row(program, math.prod(shape[:-1]), 2 * half):
        *stack, token = unravel(program, row, shape[:-1])
        for each in tensors:
            each.select(stack)
        for at, lanes in spans(program, half, _LANES):
            first, second = (program.let(x.load(token, at + i, lanes)) for i in (0, half))
            for place, angle, own, other in (
                (0, 0, first, -second),
                (half, angles - half, second, first),
            ):
                cosine, sine = (each.load(token, at + angle, lanes) for each in (cosines, sines))
                output.store(token, at + place, own * cosine + other * sine)
    return program.finish()
