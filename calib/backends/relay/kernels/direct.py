"""Any convolution or dense layer: gather a chunk of windows, and multiply them by each panel."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tir

from calib.backends.relay.kernels import pairs
from calib.backends.relay.kernels.epilogue import Epilogue
from calib.backends.relay.kernels.instructions import BYTE_DOTS, PAIRED_DOT
from calib.backends.relay.kernels.layer import Layer
from calib.backends.relay.kernels.products import Tile, pack_panels
from calib.backends.relay.kernels.program import (
    Buffer,
    Program,
    block_start,
    cast,
    load,
    zeros,
)
from calib.backends.relay.kernels.tiling import Tiling
from calib.backends.relay.kernels.windows import gather

_FEW_PIXELS = 32  # Up to here, widening weights as they load beats reading twice the bytes.
_CACHE_LINE = 64
_LEAST_TASKS = 16  # With fewer, threads would wait for each other.


def pack(layer: Layer, weights: np.ndarray) -> list[np.ndarray]:
    """The panels, and on AVX2 their repeats, if the weights suit `pairs`."""
    matrices = weights.transpose(0, 2, 3, 1).reshape(layer.groups, -1, weights[0].size)
    paired = layer.instruction_set == "avx2" and pairs.split(pack_panels(matrices, PAIRED_DOT))
    if paired:
        return paired
    dot = BYTE_DOTS[layer.instruction_set]
    panels = pack_panels(matrices, dot)
    return [panels if layer.pixels <= _FEW_PIXELS else panels.astype(dot.weight_type)]


def write(
    program: Program, layer: Layer, image: Buffer, packed: Sequence[Buffer], end: Epilogue
) -> None:
    """A task is a chunk of pixels and a run of panels, so that it writes whole cache lines."""
    weights, *repeats = packed
    dot = PAIRED_DOT if repeats else BYTE_DOTS[layer.instruction_set]
    groups, panels, steps = map(int, weights.shape[:3])
    length, outputs = steps * dot.depth, layer.channels // groups
    tiling = Tiling(layer.pixels, dot, length * np.dtype(dot.input_type).itemsize)
    run = math.gcd(panels, _CACHE_LINE // dot.width)
    run = run if tiling.chunks * panels >= _LEAST_TASKS * run else 1
    runs = panels // run

    with program.threads(tiling.chunks * groups * runs) as share:
        windows = program.scratch(dot.input_type, tiling.chunk_rows * length)
        sums = program.scratch("uint32", tiling.rows * dot.width)
        gathered = program.variable(tir.const(-1))
        with share as task:
            chunk, group = task // (groups * runs), task // runs % groups
            with program.on_change(gathered, task // runs), tiling.rows_of(program, chunk) as row:
                if math.prod(layer.window) * layer.group_inputs % dot.depth:
                    last_step = (row + 1) * length - dot.depth
                    program.store(windows, last_step, zeros(dot.input_type, dot.depth))
                gather(program, layer, image, tiling.row(chunk, row), group, windows, row * length)

            with tiling.tiles_of(program, chunk) as number, program.loop(run, "panel") as turn:
                panel, first = task % runs * run + turn, number * tiling.rows
                starts = [(first + row) * length for row in range(tiling.rows)]
                tile = Tile(program, dot, windows, starts)
                tile.multiply(weights, group * panels + panel, run, number, tiling.chunk_tiles)
                if repeats:
                    pairs.add_repeats(program, tile, group * panels + panel, *repeats)
                tile.store(sums, 0, dot.width)
                channel = group * outputs + block_start(panel, dot.width, outputs)
                with program.loop(tiling.rows, "row") as row:
                    values = cast("int32", load(sums, row * dot.width, min(dot.width, outputs)))
                    end.write(program, tiling.row(chunk, first + row), channel, values)
