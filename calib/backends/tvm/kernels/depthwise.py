"""Convolution in which each channel has its own filter, a vector of channels at a time."""

from dataclasses import replace

from tvm import tirx

from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import Image, element_type
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.packing import pad_to_multiple
from calib.backends.tvm.kernels.panels import used_lanes
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, cast, load, zeros
from calib.backends.tvm.kernels.tiling import Tiling, ceil_div

_MAX_PIXELS = 7


def is_depthwise(layer: Layer) -> bool:
    return layer.groups == layer.input_shape[3] == layer.weights.shape[0] > 1


def build_depthwise(layer: Layer, dot: Dot) -> Kernel:
    batch, height, width, channels = layer.output_shape
    rows, columns = layer.weights.shape[2:]
    lanes, dtype = dot.lanes, element_type(layer.input_grid)
    line = (layer.pads[1] + layer.input_shape[2] + layer.pads[3]) * channels
    tiling = replace(Tiling.choose(width, _MAX_PIXELS, width), chunks=1)  # A task is a whole row.
    # [vector, row, column, lane]
    packed = pad_to_multiple(layer.weights, 0, lanes).reshape(-1, lanes, rows, columns)

    program = Program()
    image = Image(program, layer, dtype, lanes)
    weights = program.constant("weights", packed.transpose(0, 2, 3, 1))
    epilogue = Epilogue(program, layer, dot)

    def widened(buffer: Buffer, start: Expr) -> Expr:
        return cast(dot.sum_type, load(buffer, start, lanes))

    with program.threads(batch * height) as share:
        lines = program.scratch("lines", rows * line + lanes, dtype)
        with share as task:
            _gather_lines(program, layer, image, task, lines, line)
            with (
                tiling.tiles_of(program, 0) as (_, first),
                program.loop("vector", ceil_div(channels, lanes)) as vector,
            ):
                zero = zeros(dot.sum_type, lanes)
                sums = [program.variable("sum", zero) for _ in range(tiling.rows)]
                with program.loop("y", rows) as y:
                    start = program.let(
                        y * line + first * layer.strides[1] * channels + vector * lanes
                    )
                    taps = (((vector * rows + y) * columns + x) * lanes for x in range(columns))
                    filters = [program.let(widened(weights, tap)) for tap in taps]
                    for pixel, total in enumerate(sums):
                        for x, w in enumerate(filters):
                            column = pixel * layer.strides[1] + x * layer.dilations[1]
                            value = widened(lines, start + column * channels)
                            program.assign(total, value * w + load(total, 0))
                for used in used_lanes(program, vector, channels, lanes):
                    for pixel, total in enumerate(sums):
                        epilogue.write(
                            task * width + first + pixel, vector * lanes, [load(total, 0)], used
                        )
    return program.finish()


def _gather_lines(
    program: Program, layer: Layer, image: Image, task: Expr, lines: Buffer, line: int
) -> None:
    """Copy the rows of the image that one row of the output needs, padded."""
    _, _, width, channels = layer.input_shape
    height = layer.output_shape[1]
    before, inside = layer.pads[1] * channels, width * channels
    with program.loop("y", layer.weights.shape[2]) as y:
        row = task % height * layer.strides[0] + y * layer.dilations[0] - layer.pads[0]
        with program.when(image.contains(row, tirx.const(0, "int32"))):
            image.fill(lines, y * line, before)
            image.copy(lines, y * line + before, image.offset(task // height, row, 0), inside)
            image.fill(lines, y * line + before + inside, line - before - inside)
        with program.otherwise():
            image.fill(lines, y * line, line)
