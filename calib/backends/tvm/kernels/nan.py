"""A kernel that stops the model if a tensor holds NaN."""

import math
from collections.abc import Sequence

from tvm import tirx

from calib.backends.tvm.kernels.layer import Kernel
from calib.backends.tvm.kernels.program import Expr, Program, as_expr, cast, ceil_div, load, zeros
from calib.backends.tvm.sizes import Size

_CHUNK = 1 << 15  # Fewer values take less time than handing them to another thread.


def build_nan_check(shape: Sequence[Size], dtype: str, message: str) -> Kernel:
    """A kernel that raises `message` if the tensor holds NaN, and otherwise does nothing."""
    program, size = Program(), math.prod(shape)
    values = program.parameter("values", shape, dtype)

    def search(start: Expr, count: Expr) -> Expr:
        seen = program.variable("seen", zeros("int32", 1))
        with program.loop("index", count) as index:
            is_nan = tirx.isnan(load(values, start + index))
            program.assign(seen, load(seen, 0) | cast("int32", is_nan))
        return load(seen, 0)

    with program.when(as_expr(size) < 2 * _CHUNK):
        program.require(search(0, size) == 0, message)
    with program.otherwise():
        chunks = size // _CHUNK + 1
        length = program.let(ceil_div(size, chunks))
        found = program.scratch("found", chunks, "int32")
        with program.threads(chunks) as share, share as chunk:
            start = chunk * length
            program.store(found, chunk, search(start, tirx.min(length, size - start)))
        with program.loop("chunk", chunks) as chunk:
            program.require(load(found, chunk) == 0, message)
    return program.finish()
