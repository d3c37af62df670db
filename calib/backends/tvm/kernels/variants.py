"""The kernels that could compute a convolution, and what each should cost.

Costs are times in units of one 16-bit product, fitted to single layers on an AMD Zen 3.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels import short_sums
from calib.backends.tvm.kernels.dense import Dense, build_dense
from calib.backends.tvm.kernels.depthwise import build_depthwise, is_depthwise
from calib.backends.tvm.kernels.direct import build_direct, is_pointwise, weight_matrices
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.instructions import (
    FLOAT_DOTS,
    INTEGER_DOTS,
    MOST_WIDE_TERMS,
    PAIRED_DOT,
    SHORT_SUM_DOT,
    W8_DOTS,
    W8A16_DOTS,
    WIDE_DOTS,
    Dot,
)
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.pairing import PairedPanels
from calib.backends.tvm.kernels.panels import PlainPanels
from calib.backends.tvm.kernels.program import ceil_div
from calib.backends.tvm.kernels.sliding import build_sliding, run_length
from calib.backends.tvm.kernels.sweep import choose_strip
from calib.backends.tvm.kernels.winograd import build_winograd, transform_costs
from calib.backends.tvm.kernels.work import counting, layer_work
from calib.backends.tvm.sizes import usual

_NARROW_COST = 1.15  # A tile of one vector loads more for each product than one of two.
_SMALL_ZERO_POINT = 40  # Most inputs lie near their zero-point, so up to here they are small.
_MOST_FLOAT_TERMS = 2**24 // (2 * 255 * 128)  # float32 sums so many exactly, with their offset.
_WINDOW_COST, _COPY_COST = 350, 1  # Of gathering a window, and each input in it, with 8 lanes.
_MOST_SLID = 32 * 1024  # Weights of one group, which `sliding` reads anew for each row.
_SIDES = (14, 28)  # Of a depthwise task.

_Builder = Callable[[Layer, Dot], Kernel | None]


class Variant(NamedTuple):
    name: str
    cost: float
    build: Callable[[], Kernel | None]  # `None` if the layer's weights do not suit it.


def variants(layer: Layer, cpu: Cpu) -> list[Variant]:
    """From the cheapest to the dearest. All give the same sums."""
    found = _depthwise(layer, cpu) if is_depthwise(layer) else _others(layer, cpu)
    return sorted(found, key=lambda variant: variant.cost)


def _plain_dot(layer: Layer, cpu: Cpu) -> Dot:
    if _is_w8a8(layer):
        return INTEGER_DOTS[cpu.name]
    if layer.weight_scales is None:
        return FLOAT_DOTS[cpu.name]
    # The depthwise kernel keeps one sum for a whole window, so a huge window is summed in float32.
    is_huge = is_depthwise(layer) and layer.weights[0].size > MOST_WIDE_TERMS
    return (W8A16_DOTS if layer.input_grid and not is_huge else W8_DOTS)[cpu.name]


def _is_w8a8(layer: Layer) -> bool:
    return element_type(layer.input_grid) == "uint8"


def _depthwise(layer: Layer, cpu: Cpu) -> Iterator[Variant]:
    dots = [(_plain_dot(layer, cpu), 1.0)]
    if cpu.name == "avx2" and _is_w8a8(layer) and layer.weights[0].size <= _MOST_FLOAT_TERMS:
        # Floats need no separate additions, but each input is converted, and strides skip none.
        dots.append((FLOAT_DOTS[cpu.name], 0.9 if layer.strides == (1, 1) else 1.2))
    for dot, cost in dots:
        for i, side in enumerate(_SIDES):
            build = partial(build_depthwise, layer, dot, side)
            yield Variant(f"{dot.input_type} tasks of {side}", cost + 0.05 * i, build)


def _others(layer: Layer, cpu: Cpu) -> Iterator[Variant]:
    dot = _plain_dot(layer, cpu)
    layer = _with_full_groups(layer, dot.lanes)
    length, outputs = layer.weights[0].size, layer.output_shape[3] // layer.groups
    pixels = usual(math.prod(layer.output_shape[:3]))
    is_gathered = layer.weights.shape[2:] != (1, 1) or layer.groups > 1
    gathering = is_gathered * (_WINDOW_COST + _COPY_COST * length) * dot.lanes / 8

    def tiles(build: _Builder, dot: Dot, product: float, window: float) -> Iterator[Variant]:
        for tile, loading in _tiles(dot, outputs):
            products = length * ceil_div(outputs, tile.width) * tile.width
            cost = pixels * layer.groups * (products * product * loading + window)
            name = f"{build.__name__.lstrip('_')} {tile.max_rows} x {tile.width}"
            yield Variant(name, cost, partial(build, layer, tile))

    if pixels <= dot.max_rows and _is_w8a8(layer):
        # One tile reads each weight once, so the time goes into fetching them.
        yield from tiles(_plain, replace(dot, keeps_bytes=True), 1, 0)
        return
    product = 2 / dot.depth if dot.sum_type != "float32" else 1.5
    yield from tiles(_plain, dot, product, gathering)
    if is_gathered and outputs * length <= _MOST_SLID and length <= (dot.most_terms or length):
        yield from tiles(_sliding, dot, product * _sliding_waste(layer, dot), 0)
    if not _is_w8a8(layer):
        return
    if cpu.name in WIDE_DOTS:
        yield from _winograd(layer, WIDE_DOTS[cpu.name])
    if cpu.name == "avx2":
        yield from tiles(_paired, PAIRED_DOT, 0.82 + 20 / length, gathering)
        assert layer.input_grid is not None
        is_one_sided = layer.input_grid.zero_point <= _SMALL_ZERO_POINT
        if is_one_sided and length >= short_sums.LEAST_LENGTH:
            yield from tiles(_short, SHORT_SUM_DOT, 0.61 + 64 / length, gathering + 1.5 * length)
        elif is_pointwise(layer):  # The dense kernel's sums are short around any zero-point.
            cost = pixels * length * (outputs * (0.6 + 50 / length) + 20)
            yield Variant("dense", cost, partial(_dense, layer, cpu))


def _winograd(layer: Layer, dot: Dot) -> Iterator[Variant]:
    for tile, loading in _tiles(dot, len(layer.weights) // layer.groups):
        for transform, cost in transform_costs(layer, tile):
            name = f"winograd {transform.size}, {tile.max_rows} x {tile.width}"
            yield Variant(name, cost * loading, partial(build_winograd, layer, tile, transform))


def _tiles(dot: Dot, outputs: int) -> Iterator[tuple[Dot, float]]:
    """The usual tile, and a narrow one if that wastes fewer lanes, each with a product's cost."""
    yield dot, 1
    if ceil_div(outputs, dot.lanes) % dot.vectors:
        yield replace(dot, vectors=1, max_rows=dot.max_rows + 2), _NARROW_COST


def _sliding_waste(layer: Layer, dot: Dot) -> float:
    """Its runs are whole steps and its tiles lie within a row, and its loops are short."""
    run, width = run_length(layer), usual(layer.output_shape[2])
    pixels, tiles = choose_strip(width, dot.max_rows, width)
    steps, strips = ceil_div(run, dot.depth), ceil_div(width, pixels * tiles)
    return steps * dot.depth / run * strips * tiles * (pixels + 0.5) / width


def _with_full_groups(layer: Layer, lanes: int) -> Layer:
    """The same layer with groups joined by zero weights, until their outputs fill a vector."""
    outputs, inputs, *window = layer.weights.shape
    counts = range(1, max(lanes * layer.groups // outputs, 1) + 1)
    joined = max(count for count in counts if layer.groups % count == 0)
    if joined == 1 or layer.input_grid is None:  # Zero times an infinite float is not zero.
        return layer
    split = layer.weights.reshape(layer.groups // joined, joined, -1, 1, inputs, *window)
    diagonal = np.eye(joined, dtype=split.dtype).reshape(joined, 1, joined, 1, 1, 1)
    weights = (split * diagonal).reshape(outputs, joined * inputs, *window)
    return replace(layer, weights=weights, groups=layer.groups // joined)


def _plain(layer: Layer, dot: Dot) -> Kernel:
    return build_direct(layer, PlainPanels(weight_matrices(layer, dot.width), dot))


def _sliding(layer: Layer, dot: Dot) -> Kernel:
    return build_sliding(layer, dot)


def _paired(layer: Layer, dot: Dot) -> Kernel | None:
    panels = PairedPanels(weight_matrices(layer, dot.width), dot)
    return build_direct(layer, panels) if panels.pays else None


def _short(layer: Layer, dot: Dot) -> Kernel:
    kernel = build_direct(layer, short_sums.ShortSumPanels(weight_matrices(layer, dot.width), dot))
    return counting(kernel, layer_work(layer, "short int8"))


def _dense(layer: Layer, cpu: Cpu) -> Kernel:
    return counting(build_dense(Dense(**vars(layer)), cpu), layer_work(layer, "short int8"))
