"""Tensors that choose their memory layout late, so that NHWC lasts from one layer to the next.

Operators always see the axes in the module's own order. A tensor is transposed as it is stored and
back as it is read; both transposes are fused into their neighbours, where they only change indices.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from tvm import relax, te, topi

from calib.backends.tvm.expressions import reshape, shape_of, with_arguments
from calib.backends.tvm.sizes import Size, Sizes

Order = tuple[int, ...]  # A tensor's axes as they lie in memory, outermost first.

# The name of the functions at which fusion stops. They also have it as an attribute, or TVM would
# take one for any other function that only copies.
STORE = "store"


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


@dataclass(frozen=True)
class Tensor:
    """A tensor of known shape: a formula still to be fused into its reader, or data in memory."""

    builder: relax.BlockBuilder
    shape: Sizes
    order: Order  # The layout that is cheapest to produce.
    formula: relax.Expr | None = None
    copies: dict[Order, relax.Expr] = field(default_factory=dict)
    # Set where the elements are integers: the `dequantize` that each reader does for itself.
    restoring: relax.Call | None = None

    @classmethod
    def computed(cls, builder: relax.BlockBuilder, formula: relax.Expr, order: Order) -> Tensor:
        formula = builder.emit(formula)
        return cls(builder, shape_of(formula), order, formula)

    @classmethod
    def stored(cls, builder: relax.BlockBuilder, data: relax.Expr, order: Order = ()) -> Tensor:
        extents = shape_of(data)
        order = order or row_major(len(extents))
        shape = tuple(extents[axis] for axis in inverse(order))
        return cls(builder, shape, order, copies={order: data})

    @property
    def rank(self) -> int:
        return len(self.shape)

    def values(self) -> relax.Expr:
        """The tensor for an operator to read. Each reader gets its own expression to fuse."""
        if self.restoring is None:
            return self._elements()
        arguments = [self._elements(), *self.restoring.args[1:]]
        return self.builder.emit(with_arguments(self.restoring, arguments))

    def store(self, order: Order, shape: Sequence[Size] | None = None) -> relax.Expr:
        """The values in memory, laid out in `order` and seen with `shape`."""
        extents = tuple(self.shape[axis] for axis in order)
        return reshape(
            self.builder, self.restored()._copy(order), extents if shape is None else shape
        )

    def settle(self) -> None:
        """Compute the elements now, since reading them would otherwise repeat the work."""
        if not self.copies:
            self._copy(self.order)

    def restored(self) -> Tensor:
        """The tensor with its pending `dequantize` applied, if it has one."""
        if self.restoring is None:
            return self
        return Tensor.computed(self.builder, self.values(), self.order)

    def transposed(self, axes: Sequence[int]) -> Tensor:
        """The same memory with its axes renamed."""
        x, renamed = self.restored(), inverse(axes)

        def rename(order: Order) -> Order:
            return tuple(renamed[axis] for axis in order)

        formula = None
        if not x.copies:
            formula = x.builder.emit(relax.op.permute_dims(x.formula, list(axes)))
        return replace(
            x,
            shape=tuple(x.shape[axis] for axis in axes),
            order=rename(x.order),
            formula=formula,
            copies={rename(order): data for order, data in x.copies.items()},
        )

    def _elements(self) -> relax.Expr:
        if not self.copies:
            return self.formula
        order, data = next(iter(self.copies.items()))
        if order == row_major(self.rank):
            return data
        return self.builder.emit(relax.op.permute_dims(data, inverse(order)))

    def _copy(self, order: Order) -> relax.Expr:
        """The elements stored in this order, reusing a copy that differs only in unit axes."""

        def moving(order: Order) -> list[int]:
            return [axis for axis in order if self.shape[axis] != 1]

        for kept, data in self.copies.items():
            if moving(kept) == moving(order):
                return data
        self.copies[order] = self.builder.emit_te(
            _transpose, self._elements(), order, primfunc_name_hint=STORE, primfunc_attrs={STORE: 1}
        )
        return self.copies[order]


def _transpose(x: te.Tensor, order: Order) -> te.Tensor:
    return topi.transpose(x, order) if order else topi.identity(x)
