"""From sums to outputs: scale, bias, residual, activation and requantization, in registers."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import ACTIVATIONS, ROUNDER
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Bound, Layer
from calib.backends.tvm.kernels.packing import pad_to_multiple
from calib.backends.tvm.kernels.program import (
    Expr,
    Program,
    cast,
    join,
    load,
    splat,
    vector_type,
)
from calib.formats import Encoding
from calib.formats.format import UINT8

_REAL = Encoding(UINT8, 1.0, 0)


class Epilogue:
    """Declares a kernel's last parameters, and writes its output."""

    def __init__(self, program: Program, layer: Layer, dot: Dot) -> None:
        self._program, self._layer, self._dot = program, layer, dot
        *pixels, self._channels = shape = layer.output_shape
        self._pixels = math.prod(pixels)

        numbers = _numbers(layer)
        rows = np.array([np.broadcast_to(row, self._channels) for row in numbers.values()])
        table = pad_to_multiple(rows.astype(np.float32), 1, dot.width)
        self._table = program.constant("numbers", table)
        self._rows = {name: index * table.shape[1] for index, name in enumerate(numbers)}
        self._offsets = None
        if layer.input_grid and element_type(layer.input_grid) == "uint8":
            totals = layer.weights.sum(axis=(1, 2, 3), dtype=np.int64)
            offsets = (dot.input_offset - layer.input_grid.zero_point) * totals
            padded = pad_to_multiple(offsets.astype(np.int32), 0, dot.width)
            self._offsets = program.constant("offsets", padded)
        if grid := layer.output_grid:
            self._zero_point = program.constant("zero", np.array([grid.zero_point], grid.dtype))

        if layer.factors:
            self._factors = program.parameter("factors", [layer.factors], "float32")
        if layer.has_residual:
            self._residual = program.parameter("residual", shape, element_type(layer.residual_grid))
        self._output = program.parameter("output", shape, element_type(layer.output_grid))

    def write(self, pixel: Expr, channel: Expr, sums: Sequence[Expr], lanes: int) -> None:
        """Finish `lanes` channels of one pixel, from sums over the raw inputs."""
        layer, program, fma = self._layer, self._program, self._dot.fma

        def number(name: str) -> Expr:
            return load(self._table, self._rows[name] + channel, lanes)

        at = pixel * self._channels + channel
        value = join(sums, lanes)
        if self._offsets is not None:
            value = value + load(self._offsets, channel, lanes)
        value = cast("float32", value)
        if layer.factors:
            run = self._pixels // layer.factors
            value = value * splat(load(self._factors, tirx.truncdiv(pixel, run)), lanes)
        value = fma(value, number("scale"), number("bias"))
        if layer.has_residual:
            residual = cast("float32", load(self._residual, at, lanes))
            is_gated = layer.is_gated
            value = value * residual if is_gated else fma(residual, number("residual scale"), value)
        if layer.activation:
            value = ACTIVATIONS[layer.activation](program, program.let(value))
            if layer.output_grid or layer.gains is not None:
                value = value * number("gain")
        if layer.output_grid or layer.is_clamped:
            value = tirx.Min(number("high"), tirx.Max(number("low"), value))
        if layer.output_grid:
            bits = tirx.reinterpret(vector_type("int32", lanes), value + ROUNDER)
            zero_point = splat(load(self._zero_point, 0), lanes)
            value = cast(element_type(layer.output_grid), bits) + zero_point
        program.store(self._output, at, value)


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
