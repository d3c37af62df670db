"""Small helpers for reading and writing Relax expressions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from calib.backends.tvm.sizes import Size, Sizes, expression, size_of
from calib.signature import Shape


def static_shape(expr: relax.Expr) -> Shape | None:
    """The shape of a tensor, unless it is known only at run time or `expr` is no tensor."""
    kind = expr.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    extents = list(kind.shape.values)
    if not all(isinstance(extent, tirx.IntImm) for extent in extents):
        return None
    return tuple(map(int, extents))


def known_shape(expr: relax.Expr) -> Sizes | None:
    """The shape of a tensor, if each of its sizes is a number or a formula of symbolic ones."""
    kind = expr.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    try:
        return shape_of(expr)
    except KeyError:
        return None


def shape_of(expr: relax.Expr) -> tuple[Any, ...]:
    """The sizes of a tensor that has a `known_shape`."""
    return tuple(map(size_of, expr.ty.shape.values))


def shape_expr(shape: Sequence[Size]) -> relax.ShapeExpr:
    return relax.ShapeExpr(list(map(expression, shape)))


def tensor_type(shape: Sequence[Size], dtype: str | None) -> relax.TensorType:
    return relax.TensorType(shape_expr(shape), dtype)


def dtype_of(expr: relax.Expr) -> str | None:
    """The type of a tensor's elements."""
    return str(expr.ty.dtype) if isinstance(expr.ty, relax.TensorType) else None


def operator_of(expr: relax.Expr | None) -> str | None:
    """The operator that the expression calls, such as `"nn.conv2d"`."""
    is_operator = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return expr.op.name.removeprefix("relax.") if expr is not None and is_operator else None


def permutation(call: relax.Call) -> tuple[int, ...]:
    """The axes of a `permute_dims`, counted from the front."""
    rank, axes = call.ty.ndim, call.attrs.axes
    return tuple(int(axis) % rank for axis in (range(rank)[::-1] if axes is None else axes))


def with_arguments(call: relax.Call, arguments: Sequence[relax.Expr]) -> relax.Call:
    return relax.Call(call.op, list(arguments), call.attrs, call.ty_args)


def constant(array: np.ndarray) -> relax.Expr:
    """A Relax constant. Given an array, `relax.const` narrows 64-bit types and copies twice."""
    return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")), array.dtype.name)


def reshape(builder: relax.BlockBuilder, data: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
    """A view of `data`; nothing is copied."""
    if known_shape(data) == tuple(shape):
        return data
    return builder.emit(relax.op.reshape(data, shape_expr(shape)))
