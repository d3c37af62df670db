"""Tensors that choose their memory layout late, so that NHWC lasts from one layer to the next.

Operators always see the axes in ONNX's order. A tensor is transposed as it is stored and back as it
is read; both transposes are fused into their neighbours, where they are only index arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from tvm import relax, te, tirx, topi

from calib.backends.tvm.kernels.layer import Grid
from calib.signature import Shape

Order = tuple[int, ...]  # A tensor's axes as they lie in memory, outermost first.

STORE = "store"  # The name of the functions at which fusion stops.


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def static_shape(expr: relax.Expr) -> Shape | None:
    """The shape of a tensor, unless it depends on the data or `expr` is no tensor."""
    if not isinstance(expr.ty, relax.TensorType) or not isinstance(expr.ty.shape, relax.ShapeExpr):
        return None
    extents = list(expr.ty.shape.values)
    if not all(isinstance(extent, tirx.IntImm) for extent in extents):
        return None
    return tuple(map(int, extents))


@dataclass(frozen=True)
class Tensor:
    """A tensor of static shape: a formula still to be fused into its reader, or data in memory."""

    builder: relax.BlockBuilder
    shape: Shape
    dtype: str
    order: Order  # The layout that is cheapest to produce.
    formula: relax.Expr | None = None
    copies: dict[Order, relax.Expr] = field(default_factory=dict)
    grid: Grid | None = None  # Set where the elements are uint8 but stand for float32.

    @classmethod
    def computed(cls, builder: relax.BlockBuilder, formula: relax.Expr, order: Order) -> Tensor:
        formula = builder.emit(formula)
        shape = static_shape(formula)
        assert shape is not None
        return cls(builder, shape, str(formula.ty.dtype), order, formula)

    @classmethod
    def stored(cls, builder: relax.BlockBuilder, data: relax.Expr, order: Order = ()) -> Tensor:
        extents = static_shape(data)
        assert extents is not None
        order = order or row_major(len(extents))
        shape = tuple(extents[axis] for axis in _inverse(order))
        return cls(builder, shape, str(data.ty.dtype), order, copies={order: data})

    @property
    def rank(self) -> int:
        return len(self.shape)

    def elements(self) -> relax.Expr:
        """The elements as they are, in ONNX's order of axes."""
        if not self.copies:
            return self.formula
        order, data = next(iter(self.copies.items()))
        if order == row_major(self.rank):
            return data
        return self.builder.emit(relax.op.permute_dims(data, _inverse(order)))

    def values(self) -> relax.Expr:
        """The numbers that the elements stand for. Each reader gets its own copy to fuse."""
        if self.grid is None:
            return self.elements()
        return self.builder.emit_te(dequantize, self.elements(), *_constants(self.grid))

    def store(self, order: Order, shape: Sequence[int] | None = None) -> relax.Expr:
        """The elements in memory, laid out in `order` and seen with `shape`."""
        extents = tuple(self.shape[axis] for axis in order)
        alike = (self.copies[kept] for kept in self.copies if self._same_layout(kept, order))
        data = next(alike, None)
        if data is None:
            data = self.copies[order] = self.builder.emit_te(
                _transpose, self.elements(), order, primfunc_name_hint=STORE
            )
        return reshape(self.builder, data, extents if shape is None else shape)

    def settle(self) -> None:
        """Compute the tensor now, since reading it would otherwise repeat the work."""
        if not self.copies:
            self.store(self.order)

    def dequantized(self) -> Tensor:
        if self.grid is None:
            return self
        return Tensor.computed(self.builder, self.values(), self.order)

    def quantized(self, grid: Grid) -> Tensor:
        """The uint8 elements that stand for this tensor on `grid`."""
        if self.grid == grid:
            return replace(self, grid=None)
        formula = self.builder.call_te(quantize, self.values(), *_constants(grid))
        return Tensor.computed(self.builder, formula, self.order)

    def transposed(self, axes: Sequence[int]) -> Tensor:
        """The same memory with its axes renamed."""
        renamed = _inverse(axes)

        def rename(order: Order) -> Order:
            return tuple(renamed[axis] for axis in order)

        formula = None
        if not self.copies:
            formula = self.builder.emit(relax.op.permute_dims(self.formula, list(axes)))
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in axes),
            order=rename(self.order),
            formula=formula,
            copies={rename(order): data for order, data in self.copies.items()},
        )

    def reshaped(self, shape: Shape) -> Tensor:
        data = self.store(row_major(self.rank), shape)
        return replace(Tensor.stored(self.builder, data), grid=self.grid)

    def _same_layout(self, first: Order, second: Order) -> bool:
        def moving(order: Order) -> list[int]:
            return [axis for axis in order if self.shape[axis] != 1]

        return moving(first) == moving(second)


def reshape(builder: relax.BlockBuilder, data: relax.Expr, shape: Sequence[int]) -> relax.Expr:
    """A view of `data`; nothing is copied."""
    if static_shape(data) == tuple(shape):
        return data
    return builder.emit(relax.op.reshape(data, relax.ShapeExpr(list(shape))))


def constant(array: np.ndarray) -> relax.Expr:
    """Left to itself, `relax.const` narrows 64-bit types to 32 bits."""
    return relax.const(np.asarray(array, order="C"), array.dtype.name)


def quantize(x: te.Tensor, scale: te.Tensor, zero_point: te.Tensor) -> te.Tensor:
    def element(*index: tirx.Var) -> tirx.Expr:
        level = tirx.nearbyint(x(*index) / scale()) + zero_point()
        return tirx.max(tirx.min(level, 255.0), 0.0).astype("int32").astype("uint8")

    return te.compute(x.shape, element, name="quantize")


def dequantize(x: te.Tensor, scale: te.Tensor, zero_point: te.Tensor) -> te.Tensor:
    def element(*index: tirx.Var) -> tirx.Expr:
        return (x(*index).astype("int32").astype("float32") - zero_point()) * scale()

    return te.compute(x.shape, element, name="dequantize")


def _constants(grid: Grid) -> list[relax.Expr]:
    return [constant(np.array(number, np.float32)) for number in grid]


def _transpose(x: te.Tensor, order: Order) -> te.Tensor:
    return topi.transpose(x, order) if order else topi.identity(x)


def _inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()
