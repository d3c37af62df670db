"""Convolution in which each channel has its own filter, a vector of channels at a time.

The sums are whole numbers in float32, which is exact, and multiplies and adds in one instruction.
"""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tir

from calib.backends.relay.kernels.epilogue import Epilogue
from calib.backends.relay.kernels.layer import Layer
from calib.backends.relay.kernels.program import (
    Buffer,
    Program,
    block_start,
    cast,
    ceil_div,
    current,
    load,
    splat,
)
from calib.backends.relay.kernels.windows import read

_LANES = 16
_TILE = 4  # Pixels of one row.
_BAND = 14  # Output rows.
_MOST_TAPS = 2**24 // (255 * 128)  # A sum of more could round.


def suits(layer: Layer) -> bool:
    is_depthwise = layer.groups == layer.channels == layer.input_shape[3] > 1
    return is_depthwise and math.prod(layer.window) <= _MOST_TAPS


def pack(layer: Layer, weights: np.ndarray) -> list[np.ndarray]:
    return [weights[:, 0].transpose(1, 2, 0).astype(np.float32)]


def write(
    program: Program, layer: Layer, image: Buffer, packed: Sequence[Buffer], end: Epilogue
) -> None:
    """A task converts a band of the input, for one vector of channels, and then filters it."""
    [weights], (batch, height, width, channels) = packed, layer.output_shape
    _, input_height, input_width, _ = layer.input_shape
    (down, across), (tap_rows, tap_columns) = layer.strides, layer.window
    lanes, tile, bands = min(_LANES, channels), min(_TILE, width), ceil_div(height, _BAND)
    band, vectors = ceil_div(height, bands), ceil_div(channels, lanes)
    rows, line = (band - 1) * down + layer.spans[0], input_width + sum(layer.pads[1::2])
    padding = splat(tir.const(layer.padding_value, "float32"), lanes)

    with program.threads(batch * bands * vectors) as share:
        inputs = program.scratch("float32", rows * line * _LANES)
        sums = program.scratch("float32", tile * _LANES)
        with program.loop(rows * line, "pixel") as pixel:  # The sides are never overwritten.
            program.store(inputs, pixel * _LANES, padding)
        with share as task:
            sample, top = (
                task // (bands * vectors),
                block_start(task // vectors % bands, band, height),
            )
            channel = block_start(task % vectors, lanes, channels)
            with program.loop(rows, "y") as row, program.loop(input_width, "x") as x:
                y, at = top * down - layer.pads[0] + row, (row * line + layer.pads[1] + x) * _LANES
                source = ((sample * input_height + y) * input_width + x) * channels + channel
                with program.if_scope(tir.all(y >= 0, y < input_height)):
                    program.store(inputs, at, cast("float32", read(image, source, lanes, "int32")))
                with program.else_scope():
                    program.store(inputs, at, padding)

            with program.loop(band, "y") as y, program.loop(ceil_div(width, tile), "tile") as part:
                left = block_start(part, tile, width)
                totals = [program.variable(splat(tir.const(0.0), lanes)) for _ in range(tile)]
                with (
                    program.loop(tap_rows, "tap_y") as tap_y,
                    program.loop(tap_columns, "tap_x") as tap_x,
                ):
                    tap = load(weights, (tap_y * tap_columns + tap_x) * channels + channel, lanes)
                    weight, row = program.named(tap), y * down + tap_y * layer.dilations[0]
                    first = row * line + left * across + tap_x * layer.dilations[1]
                    for index, total in enumerate(totals):
                        values = load(inputs, (first + index * across) * _LANES, lanes)
                        program.store(total, 0, values * weight + current(total))
                for index, total in enumerate(totals):
                    program.store(sums, index * _LANES, current(total))
                with program.loop(tile, "x") as x:
                    pixel = (sample * height + top + y) * width + left + x
                    end.write(program, pixel, channel, cast("int32", load(sums, x * _LANES, lanes)))
