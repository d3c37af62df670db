"""From sums to outputs: scale, bias, residual, activation and requantization, in registers."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import ACTIVATIONS, number
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.instructions import Dot, pack_bytes
from calib.backends.tvm.kernels.layer import Bound, Layer
from calib.backends.tvm.kernels.packing import pad_to_multiple
from calib.backends.tvm.kernels.panels import Sums
from calib.backends.tvm.kernels.program import (
    Expr,
    Program,
    cast,
    join,
    lanes_of,
    load,
    pick,
    splat,
    vector_type,
)
from calib.formats import Encoding
from calib.formats.format import UINT8

_REAL = Encoding(UINT8, 1.0, 0)
_MOST_ROUNDED = 2**30  # Anything smaller still fits int32 with its zero-point.


class Epilogue:
    """Declares a kernel's last parameters, and writes its output."""

    def __init__(self, program: Program, layer: Layer, dot: Dot) -> None:
        self._program, self._layer, self._dot = program, layer, dot
        *pixels, self._channels = shape = layer.output_shape
        self._pixels = math.prod(pixels)

        numbers = _numbers(layer)
        self._limits = _needed_limits(layer, numbers)
        rows = np.array([np.broadcast_to(row, self._channels) for row in numbers.values()])
        table = pad_to_multiple(rows.astype(np.float32), 1, dot.width)
        self._table = program.constant("numbers", table)
        self._rows = {name: index * table.shape[1] for index, name in enumerate(numbers)}
        self._offsets = None
        if layer.input_grid and element_type(layer.input_grid) == "uint8":
            totals = layer.weights.sum(axis=(1, 2, 3), dtype=np.int64)
            offsets = (dot.input_offset - layer.input_grid.zero_point) * totals
            offsets = offsets.astype(np.float32 if dot.sum_type == "float32" else np.int32)
            self._offsets = program.constant("offsets", np.pad(offsets, (0, dot.width)))
        self._zero_point = None
        if (grid := layer.output_grid) and grid.zero_point:
            self._zero_point = program.constant("zero", np.array([grid.zero_point], np.int32))

        if layer.factors:
            self._factors = program.parameter("factors", [layer.factors], "float32")
        if layer.has_residual:
            self._residual = program.parameter("residual", shape, element_type(layer.residual_grid))
        self._output = program.parameter("output", shape, element_type(layer.output_grid))

    def offsets(self, channel: Expr, vectors: int) -> list[Expr]:
        """What sums over the raw inputs must start from, if the inputs have a zero-point."""
        lanes, count = self._dot.lanes, 0 if self._offsets is None else vectors
        return [load(self._offsets, channel + i * lanes, lanes) for i in range(count)]

    def write(self, pixel: Expr, channel: Expr, sums: list[Expr], lanes: int) -> None:
        self.write_tile([pixel], channel, [sums], lanes)

    def write_tile(self, pixels: Sequence[Expr], channel: Expr, sums: Sums, lanes: int) -> None:
        """Finish `lanes` channels of each pixel, in order."""
        # Pixels are finished side by side. Narrowing takes as long for part of a register as for a
        # whole one, and each step of an activation waits for the one before.
        vectors = 8 if self._layer.activation else 4
        together = max(vectors * self._dot.lanes // lanes, 1) if lanes % self._dot.lanes == 0 else 1
        for first in range(0, len(pixels), together):
            group = list(zip(pixels, sums, strict=True))[first : first + together]
            rows = [self._scaled(pixel, channel, join(row, lanes)) for pixel, row in group]
            if self._layer.activation:
                joined = self._program.let(join(rows, len(rows) * lanes))
                rows = self._split(
                    ACTIVATIONS[self._layer.activation](self._program, joined), lanes
                )
            rows = [self._clamped(channel, row) for row in rows]
            if grid := self._layer.output_grid:
                rows = self._split(self._rounded(rows, grid), lanes)
            for (pixel, _), row in zip(group, rows, strict=True):
                self._program.store(self._output, pixel * self._channels + channel, row)

    def _constant(self, name: str, channel: Expr, like: Expr) -> Expr:
        return load(self._table, self._rows[name] + channel, lanes_of(like))

    def _scaled(self, pixel: Expr, channel: Expr, sums: Expr) -> Expr:
        layer, fma, lanes = self._layer, self._dot.fma, lanes_of(sums)
        value = cast("float32", sums)
        if layer.factors:
            run = self._pixels // layer.factors
            value *= splat(load(self._factors, tirx.truncdiv(pixel, run)), lanes)
        value = fma(value, *(self._constant(name, channel, sums) for name in ("scale", "bias")))
        if not layer.has_residual:
            return value
        residual = cast("float32", load(self._residual, pixel * self._channels + channel, lanes))
        if layer.is_gated:
            return value * residual
        return fma(residual, self._constant("residual scale", channel, sums), value)

    def _clamped(self, channel: Expr, value: Expr) -> Expr:
        layer = self._layer
        if layer.activation and (layer.output_grid or layer.gains is not None):
            value *= self._constant("gain", channel, value)
        if "low" in self._limits:
            value = tirx.Max(self._constant("low", channel, value), value)
        if "high" in self._limits:
            value = tirx.Min(self._constant("high", channel, value), value)
        return value

    def _rounded(self, rows: list[Expr], grid: Encoding) -> Expr:
        """The rows end to end, in the output's type."""
        lanes, total = lanes_of(rows[0]), len(rows) * lanes_of(rows[0])
        rows = [
            tirx.call_llvm_pure_intrin(vector_type("int32", lanes), "llvm.lrint", x) for x in rows
        ]
        zero_point = None if self._zero_point is None else load(self._zero_point, 0)
        # Every target with 8 lanes has AVX2.
        if self._dot.lanes == 8 and lanes % 8 == 0 and grid.dtype == np.uint8:
            vectors = [vector for row in rows for vector in self._split(row, 8)]
            fours = ((vectors[at : at + 4] * 4)[:4] for at in range(0, len(vectors), 4))
            return join([pack_bytes(four, zero_point) for four in fours], total)
        values = join(rows, total) + (0 if zero_point is None else splat(zero_point, total))
        least, most = (number(level, total, "int32") for level in _type_range(grid))
        return cast(element_type(grid), tirx.Min(tirx.Max(values, least), most))

    def _split(self, values: Expr, lanes: int) -> list[Expr]:
        values = self._program.let(values)
        return [pick([values], range(at, at + lanes)) for at in range(0, lanes_of(values), lanes)]


def _type_range(grid: Encoding) -> tuple[int, int]:
    limits = np.iinfo(grid.dtype)
    return limits.min, limits.max


def _needed_limits(layer: Layer, numbers: dict[str, Bound]) -> set[str]:
    """The ends of the clamp that saturating to the output's type does not stand in for."""
    least, most = -math.inf, math.inf
    if grid := layer.output_grid:
        if not _largest_result(layer, numbers) < _MOST_ROUNDED:
            return {"low", "high"}
        least, most = (level - grid.zero_point for level in _type_range(grid))
    needed = {"low": numbers["low"] > least, "high": numbers["high"] < most}
    return {name for name, is_needed in needed.items() if np.any(is_needed)}


def _largest_result(layer: Layer, numbers: dict[str, Bound]) -> float:
    """A bound on the magnitude of what is rounded, for any inputs. No activation raises it."""
    if (
        layer.input_grid is None
        or layer.factors
        or (layer.has_residual and not layer.residual_grid)
    ):
        return math.inf
    scale, bias, residual_scale, gain = (
        np.abs(numbers[name]) for name in ("scale", "bias", "residual scale", "gain")
    )
    largest_sum = layer.weights[0].size * 128 * np.ptp(_type_range(layer.input_grid))
    value = largest_sum * scale + bias + layer.has_residual * 2**15 * residual_scale
    return float(np.max(value * gain if layer.activation else value))


def _numbers(layer: Layer) -> dict[str, Bound]:
    """The epilogue's constants, per channel: scale, bias, factors and clamp bounds."""
    output, residual = layer.output_grid or _REAL, layer.residual_grid or _REAL
    # Everything is in units of the output's scale, unless an activation needs real numbers.
    step = float(output.scale) / np.asarray(1 if layer.gains is None else layer.gains, np.float64)
    unit = 1.0 if layer.activation else step
    scales = np.asarray(1 if layer.weight_scales is None else layer.weight_scales, np.float64)
    biases = layer.bias.astype(np.float64) - residual.zero_point * float(residual.scale)
    bounds = [np.asarray(bound, np.float64) / output.scale for bound in layer.clamp]
    if layer.output_grid:
        least, most = (level - output.zero_point for level in output.format.levels)
        bounds = [bound.clip(least, most) for bound in bounds]
    return {
        "scale": scales * (layer.input_grid or _REAL).scale / unit,
        "bias": biases / unit,
        "residual scale": float(residual.scale) / unit,
        "gain": 1 / step,
        "low": bounds[0],
        "high": bounds[1],
    }
