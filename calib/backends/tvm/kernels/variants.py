"""The kernels that could compute a convolution, and what each should cost.

Costs are times in units of one 16-bit product, fitted to single layers on an AMD Zen 3.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels import short_sums
from calib.backends.tvm.kernels.depthwise import build_depthwise, is_depthwise
from calib.backends.tvm.kernels.direct import build_direct, weight_matrices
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
from calib.backends.tvm.kernels.winograd import build_winograd, transform_costs
from calib.backends.tvm.kernels.work import counting, layer_work
from calib.backends.tvm.sizes import usual

_NARROW_COST = 1.15  # A tile of one vector loads more for each product than one of two.
_SMALL_ZERO_POINT = 40  # Most inputs lie near their zero-point, so up to here they are small.
_MOST_FLOAT_TERMS = 2**24 // (2 * 255 * 128)  # float32 sums so many exactly, with their offset.
_SIDES = (14, 28)  # Of a depthwise task.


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
    dot, length = _plain_dot(layer, cpu), layer.weights[0].size
    if usual(math.prod(layer.output_shape[:3])) <= dot.max_rows and _is_w8a8(layer):
        # One tile reads each weight once, so the time goes into fetching them.
        yield from _tiles(layer, _plain, replace(dot, keeps_bytes=True), 1)
        return
    yield from _tiles(layer, _plain, dot, 2 / dot.depth)
    if not _is_w8a8(layer):
        return
    if cpu.name in WIDE_DOTS:
        for transform, cost in transform_costs(layer):
            build = partial(build_winograd, layer, WIDE_DOTS[cpu.name][0], transform)
            yield Variant(f"winograd {transform.size}", cost, build)
    if cpu.name == "avx2":
        yield from _tiles(layer, _paired, PAIRED_DOT, 0.82 + 20 / length)
        assert layer.input_grid is not None
        if length >= short_sums.LEAST_LENGTH and layer.input_grid.zero_point <= _SMALL_ZERO_POINT:
            inspection = 1.5 * layer.groups / layer.output_shape[3]
            yield from _tiles(layer, _short, SHORT_SUM_DOT, 0.61 + 64 / length + inspection)


def _tiles(
    layer: Layer, build: Callable[[Layer, Dot], Kernel | None], dot: Dot, product_cost: float
) -> Iterator[Variant]:
    """The direct kernel with its usual tile, and with a narrow one if that wastes fewer lanes."""
    outputs = layer.output_shape[3] // layer.groups
    products = usual(math.prod(layer.output_shape[:3])) * layer.groups * layer.weights[0].size
    tiles = [(dot, 1.0)]
    if ceil_div(outputs, dot.lanes) % dot.vectors:
        tiles.append((replace(dot, vectors=1, max_rows=dot.max_rows + 2), _NARROW_COST))
    for tile, load_cost in tiles:
        cost = products * ceil_div(outputs, tile.width) * tile.width * product_cost * load_cost
        name = f"{build.__name__.lstrip('_')} {tile.max_rows} x {tile.width}"
        yield Variant(name, cost, partial(build, layer, tile))


def _plain(layer: Layer, dot: Dot) -> Kernel:
    return build_direct(layer, PlainPanels(weight_matrices(layer, dot.width), dot))


def _paired(layer: Layer, dot: Dot) -> Kernel | None:
    panels = PairedPanels(weight_matrices(layer, dot.width), dot)
    return build_direct(layer, panels) if panels.pays else None


def _short(layer: Layer, dot: Dot) -> Kernel:
    kernel = build_direct(layer, short_sums.ShortSumPanels(weight_matrices(layer, dot.width), dot))
    return counting(kernel, layer_work(layer, "short int8"))
