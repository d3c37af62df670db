"""The norms."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.relax.operators.layouts import from_onnx, to_onnx
from calib.graph.relax.writer import UntranslatableError, Writer, fixed, rank


def _batch_norm(
    write: Writer, x: ir.Value, *statistics: ir.Value, axis: int, epsilon: float, **given: Any
) -> tuple[ir.Value, ...]:
    """BatchNorm in inference mode, whatever `training` says: `from_fx` leaves that flag on."""
    gain, shift, mean, variance = statistics
    if not (given["scale"] and given["center"]):
        ones = np.ones(fixed(write.size(mean, 0)), write.dtype.numpy())
        gain = gain if given["scale"] else write.constant(ones)
        shift = shift if given["center"] else write.constant(0 * ones)
    layout = _layout(x, axis)
    result = write.BatchNormalization(
        to_onnx(write, x, layout), gain, shift, mean, variance, epsilon=epsilon
    )
    return from_onnx(write, result, layout), mean, variance


def _layout(x: ir.Value, channel_axis: int) -> str:
    if not 2 <= rank(x) <= 5:
        raise UntranslatableError(f"reads a tensor of {rank(x)} axes")
    letters = ["N", *"DHW"[5 - rank(x) :]]
    letters.insert(channel_axis % rank(x), "C")
    return "".join(letters)


def _positive(x: ir.Value, axes: list[int]) -> list[int]:
    return sorted(axis % rank(x) for axis in axes)


def _along(write: Writer, factors: ir.Value, x: ir.Value, axes: list[int]) -> ir.Value:
    """Factors that have just these axes of `x`, ready to be broadcast against it."""
    missing = [axis for axis in range(axes[0], rank(x)) if axis not in axes]
    return write.Unsqueeze(factors, [axis - axes[0] for axis in missing]) if missing else factors


def _to_unit_size(write: Writer, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    mean_square = write.ReduceMean(write.Mul(x, x), axes=axes)
    return write.Div(x, write.Sqrt(write.Add(mean_square, epsilon)))


def _standardised(
    write: Writer,
    operands: tuple[ir.Value, ...],
    axes: list[int],
    gain_axes: list[int],
    epsilon: float,
) -> ir.Value:
    x = operands[0]
    gain, shift = (_along(write, each, x, gain_axes) for each in operands[1:])
    centred = write.Sub(x, write.ReduceMean(x, axes=axes))
    return write.Add(write.Mul(_to_unit_size(write, centred, axes, epsilon), gain), shift)


def _layer_norm(
    write: Writer, *operands: ir.Value, axes: list[int], epsilon: float, **_: Any
) -> ir.Value:
    axes, count = _positive(operands[0], axes), rank(operands[0])
    if axes == list(range(axes[0], count)):
        return write.LayerNormalization(*operands, axis=axes[0] - count, epsilon=epsilon)
    return _standardised(write, operands, axes, axes, epsilon)


def _rms_norm(
    write: Writer, x: ir.Value, gain: ir.Value, axes: list[int], epsilon: float
) -> ir.Value:
    axes = _positive(x, axes)
    return write.Mul(_to_unit_size(write, x, axes, epsilon), _along(write, gain, x, axes))


def _instance_norm(
    write: Writer, *operands: ir.Value, channel_axis: int, axes: list[int], epsilon: float, **_: Any
) -> ir.Value:
    x = operands[0]
    axes, channels = _positive(x, axes), _positive(x, [channel_axis])
    if channels == [1] and axes == list(range(2, rank(x))):
        return write.InstanceNormalization(*operands, epsilon=epsilon)
    return _standardised(write, operands, axes, channels, epsilon)


def _group_norm(
    write: Writer, x: ir.Value, gain: ir.Value, shift: ir.Value, num_groups: int, **given: Any
) -> ir.Value:
    if _positive(x, [given["channel_axis"], *given["axes"]]) != list(range(1, rank(x))):
        raise UntranslatableError("leaves out another axis than the batch's")
    layout = _layout(x, given["channel_axis"])
    ones = np.ones(num_groups, write.dtype.numpy())
    whole = to_onnx(write, x, layout)
    groups = write.Reshape(whole, [write.size(x, 0), num_groups, -1])
    groups = write.InstanceNormalization(groups, ones, 0 * ones, epsilon=given["epsilon"])
    gain, shift = (_along(write, each, x, [1]) for each in (gain, shift))
    result = write.Add(write.Mul(write.Reshape(groups, write.Shape(whole)), gain), shift)
    return from_onnx(write, result, layout)


OPERATORS: dict[str, Callable[..., Any]] = {
    "nn.batch_norm": _batch_norm,
    "nn.layer_norm": _layer_norm,
    "nn.rms_norm": _rms_norm,
    "nn.instance_norm": _instance_norm,
    "nn.group_norm": _group_norm,
}
