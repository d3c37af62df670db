"""Any convolution or dense layer: gather a chunk of windows, and multiply them by each panel."""

import math

import numpy as np
from tvm import tir

from calib.backends.relay.kernels.epilogue import Epilogue
from calib.backends.relay.kernels.instructions import BYTE_DOTS
from calib.backends.relay.kernels.layer import Layer
from calib.backends.relay.kernels.products import Tiling, multiply, pack_panels
from calib.backends.relay.kernels.program import (
    Buffer,
    Program,
    block_start,
    cast,
    ceil_div,
    load,
    splat,
)
from calib.backends.relay.kernels.windows import gather

_FEW_PIXELS = 32  # Up to here, widening weights as they load beats reading twice the bytes.


def pack(layer: Layer, weights: np.ndarray) -> np.ndarray:
    dot = BYTE_DOTS[layer.instruction_set]
    matrices = weights.transpose(0, 2, 3, 1).reshape(layer.groups, -1, weights[0].size)
    panels = pack_panels(matrices, dot, ceil_div(weights[0].size, dot.depth) * dot.depth)
    return panels if layer.pixels <= _FEW_PIXELS else panels.astype(dot.weight_type)


def write(program: Program, layer: Layer, image: Buffer, weights: Buffer, end: Epilogue) -> None:
    dot = BYTE_DOTS[layer.instruction_set]
    groups, panels, steps = map(int, weights.shape[:3])
    length, outputs = steps * dot.depth, layer.channels // groups
    tiling = Tiling(layer.pixels, dot, length * np.dtype(dot.input_type).itemsize)
    with program.threads(tiling.chunks * groups * panels) as share:
        windows = program.scratch(dot.input_type, tiling.chunk_rows * length)
        sums = program.scratch("uint32", tiling.rows * dot.width)
        gathered = program.variable(tir.const(-1))
        with share as task:
            chunk, group = task // (groups * panels), task // panels % groups
            with program.on_change(gathered, task // panels), tiling.rows_of(program, chunk) as row:
                if length > math.prod(layer.window) * layer.group_inputs:
                    zeros = splat(tir.const(0, dot.input_type), dot.depth)
                    program.store(windows, (row + 1) * length - dot.depth, zeros)
                gather(program, layer, image, tiling.row(chunk, row), group, windows, row * length)
            channel = group * outputs + block_start(task % panels, dot.width, outputs)
            with tiling.tiles_of(program, chunk) as tile:
                panel = task % (groups * panels)
                products = multiply(program, dot, tiling, tile, windows, 0, weights, panel)
                for index, vector in enumerate(vector for row in products for vector in row):
                    program.store(sums, index * dot.lanes, vector)
                with program.loop(tiling.rows, "row") as row:
                    values = cast("int32", load(sums, row * dot.width, min(dot.width, outputs)))
                    end.write(program, tiling.row(chunk, tile * tiling.rows + row), channel, values)
