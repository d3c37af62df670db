"""Any convolution as a matrix product, on windows that each thread gathers a chunk at a time."""

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import Image, element_type
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.panels import Lookahead, Panels, used_lanes
from calib.backends.tvm.kernels.program import Program, ceil_div
from calib.backends.tvm.kernels.tiling import Tiling, on_change
from calib.backends.tvm.kernels.windows import Windows
from calib.backends.tvm.sizes import usual

_CHUNK_BYTES = 128 * 1024  # Gathered windows stay in the second-level cache.
_MIN_PIXELS, _MAX_PIXELS = 56, 100  # Pixels per chunk. Fewer reuse weights too little.
_TASK_WEIGHT_BYTES = 32 * 1024
_CACHED_WEIGHT_BYTES = 256 * 1024  # Larger weights are prefetched.
_MIN_TASKS = 16
_CACHE_WAY_BYTES = 4096  # Rows this far apart share one set of the first-level cache.


def weight_matrices(layer: Layer) -> np.ndarray:
    """[group, output, input], with the inputs in the order of a gathered window."""
    return layer.weights.transpose(0, 2, 3, 1).reshape(layer.groups, -1, layer.weights[0].size)


def build_direct(layer: Layer, panels: Panels) -> Kernel:
    dot = panels.dot
    item_bytes = np.dtype(dot.input_type).itemsize
    length, in_place = panels.length, _reads_in_place(layer, panels)
    if not in_place and length * item_bytes % 1024 == 0:
        length += 64 // item_bytes  # Or the rows of a tile would compete for one cache set.
    batch, height, width, channels = layer.output_shape
    _, inputs, rows, columns = layer.weights.shape
    windows = Windows(
        (height, width), (rows, columns), layer.strides, layer.dilations, layer.pads[:2], inputs
    )
    outputs = channels // layer.groups
    count = ceil_div(outputs, dot.width)
    fitting = _CHUNK_BYTES // (length * item_bytes)
    tiling = Tiling.choose(
        batch * height * width, dot.max_rows, min(max(fitting, _MIN_PIXELS), _MAX_PIXELS)
    )
    span = _panels_per_task(count, panels.panel_bytes, usual(tiling.chunks))
    spans = count // span
    distance = span if count * panels.panel_bytes > _CACHED_WEIGHT_BYTES else 0

    program = Program()
    image = Image(program, layer, dot.input_type, dot.lanes)
    panels.declare(program)
    epilogue = Epilogue(program, layer, dot)
    with program.threads(tiling.chunks * layer.groups * spans) as share:
        size = tiling.chunk_pixels * length
        gathered = image.values if in_place else program.scratch("windows", size, dot.input_type)
        latest = program.variable("latest", tirx.const(-1, "int32"))
        with share as task:
            part = task // spans
            chunk, group = part // layer.groups, part % layer.groups
            if not in_place:
                with on_change(program, latest, part), tiling.pixels_of(program, chunk) as (i, at):
                    windows.gather(program, image, at, group, gathered, i * length)
            with tiling.tiles_of(program, chunk) as (tile, pixel), program.loop("i", span) as i:
                panel = program.let(task % spans * span + i)
                pixels = [tiling.pixel(pixel, row) for row in range(tiling.rows)]
                places = [tile * tiling.rows + row for row in range(tiling.rows)]
                starts = [place * length for place in (pixels if in_place else places)]
                ahead = Lookahead(distance, tile, tiling.chunk_tiles)
                sums = panels.multiply(gathered, starts, group * count + panel, ahead)
                channel = group * outputs + panel * dot.width
                for lanes in used_lanes(program, panel, outputs, dot.width):
                    for at, vectors in zip(pixels, sums, strict=True):
                        epilogue.write(at, channel, vectors, lanes)
    return program.finish()


def _reads_in_place(layer: Layer, panels: Panels) -> bool:
    """Whether each window is one pixel of the input as it lies in memory."""
    form = (layer.weights.shape[2:], layer.strides, layer.pads, layer.groups)
    return (
        form == ((1, 1), (1, 1), (0, 0, 0, 0), 1)
        and panels.length == layer.input_shape[3]
        and panels.dot.input_type == element_type(layer.input_grid)
        and panels.length * np.dtype(panels.dot.input_type).itemsize % _CACHE_WAY_BYTES != 0
    )


def _panels_per_task(count: int, panel_bytes: int, chunks: int) -> int:
    """Take short panels several at a time, so that outputs are written in whole cache lines."""
    most = min(_TASK_WEIGHT_BYTES // panel_bytes, count * chunks // _MIN_TASKS)
    return max(span for span in range(1, max(most, 1) + 1) if count % span == 0)
