"""Any convolution as a matrix product, on windows that each thread gathers a chunk at a time."""

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import Image
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.packing import pack_panels
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, load
from calib.backends.tvm.kernels.tile import multiply_tile, panel_lanes
from calib.backends.tvm.kernels.tiling import Tiling

_CHUNK_BYTES = 128 * 1024


def build_direct(layer: Layer, dot: Dot) -> Kernel:
    batch, height, width, channels = layer.output_shape
    outputs = channels // layer.groups
    matrices = layer.weights.transpose(0, 2, 3, 1).reshape(layer.groups, outputs, -1)
    packed = pack_panels(matrices, dot).astype(dot.weight_type)
    _, panels, steps, _, _ = packed.shape
    window = steps * dot.depth
    chunk_pixels = _CHUNK_BYTES // (window * np.dtype(dot.input_type).itemsize)
    tiling = Tiling.choose(batch * height * width, dot.max_rows, min(max(chunk_pixels, 56), 96))

    program = Program()
    image = Image(program, layer, dot.input_type, dot.lanes)
    weights = program.constant("weights", packed)
    epilogue = Epilogue(program, layer, dot)
    with program.threads():
        size = tiling.chunk_tiles * tiling.rows * window
        windows = program.scratch("windows", size, dot.input_type)
        gathered = program.variable("gathered", tirx.const(-1, "int32"))
        with program.shared_loop("task", tiling.chunks * layer.groups * panels) as task:
            part, panel = task // panels, task % panels
            chunk, group = part // layer.groups, part % layer.groups
            with program.when(load(gathered, 0) != part):
                program.assign(gathered, part)
                with (
                    tiling.tiles_of(program, chunk) as (tile, pixel),
                    program.loop("row", tiling.rows) as row,
                ):
                    start = (tile * tiling.rows + row) * window
                    _gather_window(program, layer, image, windows, start, pixel + row, group)
            with tiling.tiles_of(program, chunk) as (tile, pixel):
                rows = [(tile * tiling.rows + row) * window for row in range(tiling.rows)]
                start = (group * panels + panel) * window * dot.width
                sums = multiply_tile(program, dot, windows, rows, weights, start, steps)
                for lanes in panel_lanes(program, panel, outputs, dot.width):
                    for row, vectors in enumerate(sums):
                        channel = group * outputs + panel * dot.width
                        epilogue.write(pixel + row, channel, vectors, lanes)
    return program.finish()


def _gather_window(
    program: Program,
    layer: Layer,
    image: Image,
    windows: Buffer,
    start: Expr,
    pixel: Expr,
    group: Expr,
) -> None:
    """Copy the inputs of one output pixel, in the order [kernel row, kernel column, channel]."""
    _, height, width, _ = layer.output_shape
    _, channels, rows, columns = layer.weights.shape
    down, across = layer.dilations
    sample = pixel // (height * width)
    top = pixel // width % height * layer.strides[0] - layer.pads[0]
    left = pixel % width * layer.strides[1] - layer.pads[1]
    corner = image.offset(sample, top, left) + group * channels

    def copy_window() -> None:
        run = columns if across == 1 and layer.groups == 1 else 1  # Taps that adjoin in memory.
        with program.loop("y", rows) as y, program.loop("x", columns // run) as x:
            offset = corner + image.offset(0, y * down, x * across)
            image.copy(windows, start + (y * columns + x) * channels, offset, run * channels)

    if not any(layer.pads):
        copy_window()
        return
    with program.when(image.contains(top, left, (rows - 1) * down + 1, (columns - 1) * across + 1)):
        copy_window()
    with program.otherwise(), program.loop("y", rows) as y, program.loop("x", columns) as x:
        tap = start + (y * columns + x) * channels
        with program.when(image.contains(top + y * down, left + x * across)):
            image.copy(windows, tap, corner + image.offset(0, y * down, x * across), channels)
        with program.otherwise():
            image.fill(windows, tap, channels)
