"""Reading and writing the parts of a tensor that indices pick."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.relax.writer import Size, UntranslatableError, Writer, rank

_INT64 = ir.DataType.INT64
_COMBINING = {"update": None, "add": "add", "mul": "mul"}


def _take(write: Writer, x: ir.Value, indices: Any, axis: int | None, mode: str) -> ir.Value:
    if mode not in ("fast", "wrap", "clip"):
        raise UntranslatableError(f"has the mode {mode!r}")
    is_tensor = isinstance(indices, ir.Value) and indices.dtype is not None
    indices = write.cast(indices, _INT64) if is_tensor else write.scalar(indices, _INT64)
    if mode != "fast":
        count = write.scalar(write.size(x, axis or 0), _INT64)
        if mode == "wrap":
            indices = write.Mod(indices, count)
        else:
            indices = write.Clip(indices, np.int64(0), write.Sub(count, np.int64(1)))
    return write.Gather(x, indices, axis=axis or 0)


def _strided_slice(
    write: Writer, x: ir.Value, axes: Any, begin: Any, end: Any, strides: Any = None, **_: Any
) -> ir.Value:
    return write.Slice(x, begin, end, axes, strides) if axes else x


def _coordinates(write: Writer, indices: tuple[ir.Value, ...]) -> ir.Value:
    """One tensor of indices for each leading axis, broadcast and stacked as GatherND wants."""
    if any(each.dtype == ir.DataType.BOOL for each in indices):
        raise UntranslatableError("is indexed with a mask")
    wide = [write.cast(each, _INT64) for each in indices]
    shape = write.Shape(reduce(write.Add, wide))
    return write.Concat(*(write.Unsqueeze(write.Expand(x, shape), [-1]) for x in wide), axis=-1)


def _index_put(
    write: Writer, x: ir.Value, indices: tuple[ir.Value, ...], values: ir.Value, accumulate: bool
) -> ir.Value:
    coordinates = _coordinates(write, indices)
    values = write.Expand(values, write.Shape(write.GatherND(x, coordinates)))
    return write.ScatterND(x, coordinates, values, reduction="add" if accumulate else None)


def _scatter(op_type: str) -> Callable[..., ir.Value]:
    def convert(
        write: Writer, x: ir.Value, at: ir.Value, values: ir.Value, reduction: str, **axis: int
    ) -> ir.Value:
        if reduction not in _COMBINING:
            raise UntranslatableError(f"has the reduction {reduction!r}")
        at = write.cast(at, _INT64)
        return write.node(op_type, x, at, values, reduction=_COMBINING[reduction], **axis)

    return convert


def _slice_scatter(
    write: Writer, x: ir.Value, values: ir.Value, start: Size, end: Size, step: Size, axis: int
) -> ir.Value:
    axis %= rank(x)
    at = write.Slice(write.positions(write.size(x, axis)), [start], [end], [0], [step])
    at = write.Expand(write.Reshape(at, [-1] + [1] * (rank(x) - 1 - axis)), write.Shape(values))
    return write.ScatterElements(x, at, values, axis=axis)


def _one_hot(
    write: Writer, indices: ir.Value, on: float, off: float, depth: int, axis: int
) -> ir.Value:
    axis %= rank(indices) + 1
    classes = np.arange(depth).reshape([-1] + [1] * (rank(indices) - axis))
    is_hot = write.Equal(write.Unsqueeze(write.cast(indices, _INT64), [axis]), classes)
    return write.Where(is_hot, *(write.scalar(each, write.result_dtype) for each in (on, off)))


OPERATORS: dict[str, Callable[..., Any]] = {
    "take": _take,
    "strided_slice": _strided_slice,
    "dynamic_strided_slice": lambda write, x, begin, end, strides: write.Slice(
        x, begin, end, list(range(rank(x))), strides
    ),
    "gather_elements": lambda write, x, at, axis: write.GatherElements(x, at, axis=axis),
    "gather_nd": lambda write, x, at, **given: write.GatherND(x, write.cast(at, _INT64), **given),
    "index_tensor": lambda write, x, indices: write.GatherND(x, _coordinates(write, indices)),
    "index_put": _index_put,
    "scatter_elements": _scatter("ScatterElements"),
    "scatter_nd": _scatter("ScatterND"),
    "slice_scatter": _slice_scatter,
    "one_hot": _one_hot,
    "nonzero": lambda write, x: write.NonZero(x),
}
