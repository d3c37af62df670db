"""Loops over the rows of a tensor, and along a row."""

from collections.abc import Iterator

from tvm import tirx

from calib.backends.tvm.kernels.program import (
    Expr,
    Program,
    as_expr,
    ceil_div,
    lanes_of,
    pick,
    zeros,
)
from calib.backends.tvm.sizes import Size

_TASK_VALUES = 1 << 13  # Fewer values take less time than handing them to another thread.


def each_row(program: Program, rows: Size, length: int) -> Iterator[Expr]:
    """Loop over rows: on this thread if they are few, and otherwise on all threads."""
    most = ceil_div(_TASK_VALUES, length)
    with program.when(as_expr(rows) <= most), program.loop("row", rows) as row:
        yield row
    with (
        program.otherwise(),
        program.threads(ceil_div(rows, most)) as share,
        share as task,
        program.loop("row", tirx.min(most, as_expr(rows) - task * most)) as row,
    ):
        yield program.let(task * most + row)


def spans(program: Program, length: int, lanes: int) -> Iterator[tuple[Expr, int]]:
    """Emit the loop's body for whole vectors and for a short last one: their start and lanes."""
    whole, rest = divmod(length, lanes)
    if whole:
        with program.loop("vector", whole) as vector:
            yield vector * lanes, lanes
    if rest:
        yield whole * lanes, rest


def filled(x: Expr, lanes: int) -> Expr:
    """A short vector, followed by zeros."""
    used, dtype = lanes_of(x), str(x.ty.dtype).partition("x")[0]
    return (
        x if used == lanes else pick([x, zeros(dtype, used)], [min(i, used) for i in range(lanes)])
    )
