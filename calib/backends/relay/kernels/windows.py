"""Reading the input: padded, unsigned, and in the type that the products take."""

from tvm import tir

from calib.backends.relay.kernels.layer import Layer
from calib.backends.relay.kernels.program import (
    Buffer,
    Expr,
    Program,
    block_start,
    cast,
    ceil_div,
    like,
    load,
    splat,
)

_WIDEST_COPY = 32


def locate(layer: Layer, pixel: Expr) -> tuple[Expr, Expr, Expr]:
    """The sample, row and column of an output pixel."""
    _, height, width, _ = layer.output_shape
    return pixel // (height * width), pixel // width % height, pixel % width


def read(image: Buffer, start: Expr, lanes: int, dtype: str) -> Expr:
    values = cast("uint8", load(image, start, lanes))
    return cast(dtype, values ^ like(values, 128) if image.dtype == "int8" else values)


def gather(
    program: Program, layer: Layer, image: Buffer, pixel: Expr, group: Expr, to: Buffer, at: Expr
) -> None:
    """Copy the window of an output pixel, as [row, column, channel of the group]."""
    _, height, width, channels = layer.input_shape
    (rows, columns), inputs = layer.window, layer.group_inputs
    sample, row, column = locate(layer, pixel)
    left = column * layer.strides[1] - layer.pads[1]

    def copy(source: Expr | None, target: Expr, count: int) -> None:
        lanes = min(2 ** (count.bit_length() - 1), _WIDEST_COPY)
        padding = splat(tir.const(layer.padding_value, to.dtype), lanes)
        with program.loop(ceil_div(count, lanes), "part") as part:
            skip = block_start(part, lanes, count)
            values = padding if source is None else read(image, source + skip, lanes, to.dtype)
            program.store(to, target + skip, values)

    with program.loop(rows, "y") as tap_row:
        y = row * layer.strides[0] - layer.pads[0] + tap_row * layer.dilations[0]
        source = ((sample * height + y) * width + left) * channels + group * inputs
        target = at + tap_row * columns * inputs
        is_one_run = layer.groups == 1 and layer.spans[1] == columns
        if is_one_run and not any(layer.pads):
            copy(source, target, columns * inputs)
            return
        has_row = tir.all(y >= 0, y < height)
        is_inside = tir.all(has_row, left >= 0, left + columns <= width)
        with program.if_scope(is_inside if is_one_run else tir.const(False, "bool")):
            copy(source, target, columns * inputs)
        with program.else_scope(), program.loop(columns, "x") as tap:
            x = tap * layer.dilations[1]
            with program.if_scope(tir.all(has_row, left + x >= 0, left + x < width)):
                copy(source + x * channels, target + tap * inputs, inputs)
            with program.else_scope():
                copy(None, target + tap * inputs, inputs)
