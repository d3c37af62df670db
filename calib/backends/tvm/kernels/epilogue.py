"""From sums to outputs: scale, bias, residual, clamp and rounding, while still in registers."""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import ROUNDER, gelu
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Layer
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
        self._channels = layer.output_shape[3]
        output, residual = layer.output_grid or _REAL, layer.residual_grid or _REAL

        def per_channel(name: str, values: np.ndarray, dtype: str) -> Expr:
            return program.constant(name, pad_to_multiple(values.astype(dtype), 0, dot.width))

        # Everything is measured in steps of the output's grid, unless GELU needs real numbers.
        unit = output.scale if layer.gelu_gains is None else 1.0
        if layer.gelu_gains is not None:
            self._gains = per_channel("gains", layer.gelu_gains / output.scale, "float32")
        scales = np.ones(self._channels)
        if layer.input_grid:
            scales = np.asarray(layer.weight_scales, np.float64) * layer.input_grid.scale
            totals = layer.weights.sum(axis=(1, 2, 3), dtype=np.int64)
            excess = layer.input_grid.zero_point - dot.input_offset
            self._offsets = per_channel("offsets", -excess * totals, "int32")
        biases = layer.bias.astype(np.float64) - residual.zero_point * float(residual.scale)
        self._scales = per_channel("scales", scales / unit, "float32")
        self._biases = per_channel("biases", biases / unit, "float32")
        bounds = np.array(layer.clamp, np.float64) / output.scale
        if layer.output_grid:
            bounds = bounds.clip(-output.zero_point, 255 - output.zero_point)
            self._zero_point = program.constant("zero", np.array([output.zero_point], "uint8"))
        scalars = [*bounds, float(residual.scale) / float(unit)]
        self._scalars = program.constant("scalars", np.array(scalars, "float32"))

        shape = layer.output_shape
        if layer.has_residual:
            self._residual = program.parameter("residual", shape, element_type(layer.residual_grid))
        self._output = program.parameter("output", shape, element_type(layer.output_grid))

    def write(self, pixel: Expr, channel: Expr, sums: Sequence[Expr], lanes: int) -> None:
        """Finish `lanes` channels of one pixel, from sums over the raw inputs."""
        layer, program, fma = self._layer, self._program, self._dot.fma
        at = pixel * self._channels + channel
        low, high, residual_scale = (splat(load(self._scalars, i), lanes) for i in range(3))
        value = join(sums, lanes)
        if layer.input_grid:
            value = cast("float32", value + load(self._offsets, channel, lanes))
        value = fma(value, load(self._scales, channel, lanes), load(self._biases, channel, lanes))
        if layer.has_residual:
            value = fma(cast("float32", load(self._residual, at, lanes)), residual_scale, value)
        if layer.gelu_gains is not None:
            value = gelu(program, value) * load(self._gains, channel, lanes)
        value = tirx.Min(high, tirx.Max(low, value))
        if layer.output_grid:
            bits = tirx.reinterpret(vector_type("int32", lanes), value + ROUNDER)
            value = cast("uint8", bits) + splat(load(self._zero_point, 0), lanes)
        program.store(self._output, at, value)
