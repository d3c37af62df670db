"""Reducing, scanning and sorting along axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.relax.writer import Writer, rank


def _reduction(op_type: str) -> Callable[..., ir.Value]:
    def convert(write: Writer, x: ir.Value, axis: list[int] | None, keepdims: bool) -> ir.Value:
        if axis == []:
            return x
        if is_boolean := write.dtype == ir.DataType.BOOL:  # ONNX reduces only numbers.
            x = write.cast(x, ir.DataType.INT32)
        if op_type == "ReduceSum":
            result = write.ReduceSum(x, axis, keepdims=int(keepdims))
        else:
            result = write.node(op_type, x, axes=axis, keepdims=int(keepdims))
        return write.cast(result, write.result_dtype) if is_boolean else result

    return convert


def _variance(write: Writer, x: ir.Value, axis: list[int] | None, keepdims: bool) -> ir.Value:
    centred = write.Sub(x, write.ReduceMean(x, axes=axis))
    return write.ReduceMean(write.Mul(centred, centred), axes=axis, keepdims=int(keepdims))


def _position_of(op_type: str) -> Callable[..., ir.Value]:
    def convert(write: Writer, x: ir.Value, axis: int | None, keepdims: bool) -> ir.Value:
        if axis is not None:
            return write.node(op_type, x, axis=axis, keepdims=int(keepdims))
        position = write.node(op_type, write.Reshape(x, [-1]), keepdims=0)
        return write.Reshape(position, [1] * rank(x)) if keepdims else position

    return convert


def _cumsum(write: Writer, x: ir.Value, axis: int | None, exclusive: bool, **_: Any) -> ir.Value:
    is_boolean = write.result_dtype == ir.DataType.BOOL
    x = write.cast(x, ir.DataType.INT64 if is_boolean else write.result_dtype)
    x = write.Reshape(x, [-1]) if axis is None else x
    sums = write.CumSum(x, np.int64(axis or 0), exclusive=int(exclusive))
    return write.cast(sums, write.result_dtype) if is_boolean else sums


def _top(
    write: Writer, x: ir.Value, k: int, axis: int, largest: bool, **given: Any
) -> ir.Value | tuple[ir.Value, ir.Value]:
    count = k if k > 0 else write.size(x, axis)
    values, indices = write.several(2, "TopK", x, [count], axis=axis, largest=int(largest))
    indices.dtype = ir.DataType.INT64
    indices = write.cast(indices, ir.DataType.from_numpy(np.dtype(given.get("dtype") or "int32")))
    return {"values": values, "indices": indices}.get(given["ret_type"], (values, indices))


def _sorting(result: str) -> Callable[..., Any]:
    return lambda write, x, axis, descending, **given: _top(
        write, x, 0, axis, descending, ret_type=result, **given
    )


OPERATORS: dict[str, Callable[..., Any]] = {
    **{n: _reduction(f"Reduce{n.capitalize()}") for n in ("sum", "mean", "max", "min", "prod")},
    "variance": _variance,
    "std": lambda write, x, **given: write.Sqrt(_variance(write, x, **given)),
    "argmax": _position_of("ArgMax"),
    "argmin": _position_of("ArgMin"),
    "cumsum": _cumsum,
    "topk": _top,
    "sort": _sorting("values"),
    "argsort": _sorting("indices"),
}
