"""Making tensors, and rearranging them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.editing import constant
from calib.graph.relax.writer import Size, UntranslatableError, Writer, fixed, rank

_LAST = np.iinfo(np.int64).max
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _reshape(write: Writer, x: ir.Value, shape: list[Size]) -> ir.Value:
    free = [size for size in shape if isinstance(size, ir.Value) or size < 0]
    if len(free) == 1 and 0 not in shape:  # Then the shape need not be computed at run time.
        shape = [-1 if size is free[0] else size for size in shape]
    if (array := constant(x)) is not None and all(isinstance(size, int) for size in shape):
        return write.constant(array.reshape(list(map(fixed, shape))))
    return write.Reshape(x, shape, allowzero=1 if 0 in shape and -1 not in shape else None)


def _expand_dims(write: Writer, x: ir.Value, axis: list[int]) -> ir.Value:
    if (array := constant(x)) is not None:
        return write.constant(np.expand_dims(array, axis))
    return write.Unsqueeze(x, axis) if axis else x


def _squeeze(write: Writer, x: ir.Value, axis: list[int] | None) -> ir.Value:
    """Squeeze, skipping any axis longer than 1 as Relax does. ONNX would fail on it."""
    sizes = write.sizes(x)
    if axis is None:
        axes = [index for index, size in enumerate(sizes) if size == 1]
    else:
        axes = [i for i in axis if sizes[i] == 1 or isinstance(sizes[i], ir.Value)]
    return write.Squeeze(x, axes) if axes else x


def _concat(write: Writer, parts: tuple[ir.Value, ...], axis: int | None) -> ir.Value:
    if axis is None:
        return write.Concat(*(write.Reshape(x, [-1]) for x in parts), axis=0)
    return write.Concat(*parts, axis=axis)


def _split(
    write: Writer, x: ir.Value, indices_or_sections: int | list[int], axis: int
) -> tuple[ir.Value, ...]:
    size, cuts = write.size(x, axis), indices_or_sections
    if isinstance(cuts, int):
        if not isinstance(size, int):
            step = write.Div(write.Add(size, [cuts - 1]), [cuts])
            ends = [write.Mul(step, [index]) for index in range(cuts + 1)]
            return tuple(write.slice(x, axis, *ends[i : i + 2]) for i in range(cuts))
        cuts = [-(-size // cuts) * index for index in range(1, cuts)]
    if isinstance(size, int):
        lengths = np.diff(np.clip([0, *cuts, size], 0, size))
        return write.several(len(lengths), "Split", x, lengths, axis=axis)
    return tuple(
        write.slice(x, axis, *pair) for pair in zip([0, *cuts], [*cuts, _LAST], strict=True)
    )


def repeat(write: Writer, x: ir.Value, repeats: int, axis: int | None) -> ir.Value:
    if axis is None:
        return write.Reshape(write.Expand(write.Reshape(x, [-1, 1]), [1, repeats]), [-1])
    axis %= rank(x)
    sizes = write.sizes(x)
    copies = write.Expand(write.Unsqueeze(x, [axis + 1]), [repeats] + [1] * len(sizes[axis + 1 :]))
    return _reshape(write, copies, [*sizes[:axis], -1, *sizes[axis + 1 :]])


def _tile(write: Writer, x: ir.Value, repeats: list[int]) -> ir.Value:
    repeats = [1] * (rank(x) - len(repeats)) + repeats
    return write.Tile(_expand_dims(write, x, list(range(len(repeats) - rank(x)))), repeats)


def _pad(
    write: Writer, x: ir.Value, pad_width: list[int], pad_value: float, pad_mode: str
) -> ir.Value:
    before, after = pad_width[::2], pad_width[1::2]
    if pad_mode in _PAD_MODES:
        value = pad_value if pad_mode == "constant" else None
        return write.Pad(x, before + after, value, mode=_PAD_MODES[pad_mode])
    if pad_mode != "circular":
        raise UntranslatableError(f"has the unknown mode {pad_mode!r}")
    for axis, (size, first, last) in enumerate(zip(write.sizes(x), before, after, strict=True)):
        if first or last:
            count = write.Add([size], [first + last])
            x = write.Gather(
                x, write.Mod(write.Sub(write.positions(count), [first]), [size]), axis=axis
            )
    return x


def _meshgrid(write: Writer, lines: tuple[ir.Value, ...], indexing: str) -> tuple[ir.Value, ...]:
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [write.size(lines[axis], 0) for axis in axes]
    return tuple(
        write.Expand(write.Reshape(line, [-1] + [1] * (len(axes) - 1 - axis)), shape)
        for line, axis in zip(lines, axes, strict=True)
    )


def _full(write: Writer, shape: list[Size], value: Any, **_: Any) -> ir.Value:
    dtype = write.result_dtype
    filling = (
        write.cast(value, dtype) if isinstance(value, ir.Value) else write.scalar(value, dtype)
    )
    return write.Expand(filling, shape) if shape else filling


def _arange(write: Writer, *bounds: Any, **_: Any) -> ir.Value:
    whole = not any(isinstance(bound, float) for bound in bounds)
    dtype = ir.DataType.INT64 if whole else ir.DataType.FLOAT
    numbers = write.Range(*(write.scalar(bound, dtype) for bound in bounds))
    numbers.dtype = dtype
    return write.cast(numbers, write.result_dtype)


def _eye(write: Writer, rows: Size, columns: Size, k: Size, **_: Any) -> ir.Value:
    ones_at = write.Unsqueeze(write.Add(write.positions(rows), [k]), [1])
    return write.cast(write.Equal(ones_at, write.positions(columns)), write.result_dtype)


def _triangle(upper: bool) -> Callable[..., ir.Value]:
    return lambda write, x, k: write.Trilu(x, write.scalar(k, ir.DataType.INT64), upper=int(upper))


def _tensor_to_shape(write: Writer, x: ir.Value) -> list[Size]:
    if (array := constant(x)) is not None:
        return list(map(int, array))
    sizes = write.cast(x, ir.DataType.INT64)
    return [write.Gather(sizes, [axis]) for axis in range(fixed(write.size(x, 0)))]


OPERATORS: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "flatten": lambda write, x: _reshape(write, x, [-1]),
    "nn.batch_flatten": lambda write, x: write.Flatten(x),
    "permute_dims": lambda write, x, axes: write.transpose(
        x, range(rank(x))[::-1] if axes is None else [axis % rank(x) for axis in axes]
    ),
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "broadcast_to": lambda write, x, shape: write.Expand(x, shape),
    "concat": _concat,
    "stack": lambda write, parts, axis: write.Concat(
        *(write.Unsqueeze(x, [axis or 0]) for x in parts), axis=axis or 0
    ),
    "split": _split,
    "repeat": repeat,
    "tile": _tile,
    "flip": lambda write, x, axis: write.Slice(x, [-1], [-_LAST], [axis], [-1]),
    "nn.pad": _pad,
    "meshgrid": _meshgrid,
    "full": _full,
    "zeros": lambda write, shape, **_: _full(write, shape, 0),
    "ones": lambda write, shape, **_: _full(write, shape, 1),
    "full_like": lambda write, x, value, **_: _full(write, write.sizes(x), value),
    "zeros_like": lambda write, x, **_: _full(write, write.sizes(x), 0),
    "ones_like": lambda write, x, **_: _full(write, write.sizes(x), 1),
    "arange": _arange,
    "eye": _eye,
    "eye_like": lambda write, x, k, **_: _eye(write, write.size(x, 0), write.size(x, 1), k),
    "tril": _triangle(upper=False),
    "triu": _triangle(upper=True),
    "size": lambda write, x: write.Size(x),
    "shape_of": lambda write, x: write.sizes(x),
    "shape_to_tensor": lambda write, shape: write.vector(shape),
    "tensor_to_shape": _tensor_to_shape,
    "vm.builtin.tensor_to_shape": _tensor_to_shape,
}
