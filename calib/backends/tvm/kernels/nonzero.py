"""A kernel that lists the places at which a tensor is true."""

import math
from collections.abc import Sequence

from tvm import tirx

from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.program import Program, as_expr, cast, load
from calib.backends.tvm.sizes import Size


def build_nonzero(shape: Sequence[Size], count: Size) -> Kernel:
    """It reads uint8 flags, of which `count` are set, and writes a row of indices for each axis."""
    program = Program()
    flags = program.parameter("flags", shape, "uint8")
    # TVM takes a function of one tensor for a possible reshape, and fails on this one's form.
    program.parameter("count", (), "int64")
    places = program.parameter("places", (len(shape), count), "int64")
    found = program.variable("found", tirx.const(0, "int32"))
    with (
        program.loop("index", math.prod(shape)) as index,
        program.when(load(flags, index) != tirx.const(0, "uint8")),
    ):
        for axis, length in enumerate(shape):
            place = index // as_expr(math.prod(shape[axis + 1 :])) % as_expr(length)
            program.store(places, axis * count + load(found, 0), cast("int64", place))
        program.assign(found, load(found, 0) + 1)
    return program.finish()
