"""What the graph asks of the attention kernels, and where its matrices lie in memory."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, as_expr, cast, lanes_of, load
from calib.backends.tvm.kernels.rounding import Rounder, Rounding
from calib.backends.tvm.sizes import Size, Sizes


class Layout(NamedTuple):
    """A stack of matrices in memory. An axis that is broadcast has a stride of 0."""

    size: Size
    strides: Sizes
    sharing: int = 1  # How many neighbouring heads share one matrix.
    offset: Size = 0


@dataclass(frozen=True)
class Attention:
    stack: Sizes  # The axes before the matrices: samples and heads.
    queries: Size
    keys: Size
    depth: int  # The length of a query or key.
    outputs: int  # The length of a value.
    scale: float
    query_layout: Layout  # [query, depth]
    key_layout: Layout  # [depth, key]
    value_layout: Layout  # [key, output], with contiguous outputs.
    output_layout: Layout  # [query, output], likewise.
    mask_layout: Layout | None  # [query, key], with contiguous or broadcast queries.
    rounding: Rounding | None = None  # Of the output.
    gain_layout: Layout | None = None  # Of the rounding's gains, like the output's.


class Matrices:
    """A parameter of the kernel, and where the current task's matrix lies in it."""

    def __init__(self, program: Program, buffer: Buffer, layout: Layout) -> None:
        self._buffer, self._first = buffer, layout.offset
        *self._stack, self.down, self.across = layout.strides
        self._program, self._sharing, self._start = program, layout.sharing, 0

    @classmethod
    def declare(
        cls, program: Program, name: str, layout: Layout, dtype: str = "float32"
    ) -> "Matrices":
        return cls(program, program.parameter(name, [layout.size], dtype), layout)

    def select(self, index: list[Expr]) -> None:
        index = [*index[:-1], *(head // self._sharing for head in index[-1:])]
        steps = (_wide(i) * _wide(stride) for i, stride in zip(index, self._stack, strict=True))
        self._start = self._program.let(sum(steps, _wide(self._first)))

    def load(self, row: Expr, column: Expr, lanes: int = 1) -> Expr:
        return load(self._buffer, self._offset(row, column), lanes)

    def store(self, row: Expr, column: Expr, value: Expr) -> None:
        self._program.store(self._buffer, self._offset(row, column), value)

    def _offset(self, row: Expr, column: Expr) -> Expr:
        return self._start + _wide(row) * _wide(self.down) + _wide(column) * _wide(self.across)


class Operands:
    """Declares the tensors of an attention kernel."""

    def __init__(self, program: Program, form: Attention, element: str) -> None:
        self._program, self._stack = program, form.stack
        self._gains, grid = None, form.rounding.grid if form.rounding else None
        if form.rounding and form.gain_layout:
            gains = program.constant("gains", form.rounding.per_step.astype(np.float32))
            self._gains = Matrices(program, gains, form.gain_layout)
            self._round = Rounder(program, form.rounding.grid)

        tensor = partial(Matrices.declare, program)
        self.queries = tensor("queries", form.query_layout, element)
        self.keys = tensor("keys", form.key_layout, element)
        self.values = tensor("values", form.value_layout, element)
        self.mask = form.mask_layout and tensor("mask", form.mask_layout)
        self._output = tensor("output", form.output_layout, element_type(grid))

    def select(self, matrix: Expr) -> None:
        """Point every tensor at this matrix of its stack."""
        index = unravel(self._program, matrix, self._stack)
        for matrices in (
            self.queries,
            self.keys,
            self.values,
            self.mask,
            self._gains,
            self._output,
        ):
            if matrices is not None:
                matrices.select(index)

    def write(self, query: Expr, column: Expr, result: Expr) -> None:
        if self._gains is not None:
            result = self._round(result * self._gains.load(query, column, lanes_of(result)))
        self._output.store(query, column, result)


def unravel(program: Program, flat: Expr, shape: Sizes) -> list[Expr]:
    """An index for each axis."""
    index = []
    for axis, extent in enumerate(shape):
        outer = tirx.truncdiv(flat, as_expr(math.prod(shape[axis + 1 :])))
        index.append(program.let(tirx.truncmod(outer, as_expr(extent))))
    return index


def _wide(value: Expr) -> Expr:
    """The value as int64. With int32, LLVM would widen each index anew in the inner loops."""
    return cast("int64", as_expr(value))
