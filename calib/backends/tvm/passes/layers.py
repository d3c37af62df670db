"""Convolutions and matrix products with constant weights, as the kernels describe them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import relax

from calib.backends.rewrites.phases import Slide
from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import (
    constant,
    dtype_of,
    known_shape,
    operator_of,
    shape_of,
    tensor_type,
)
from calib.backends.tvm.kernels import Layer, build_kernel
from calib.backends.tvm.kernels.dense import Dense
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.deconvolution import deconvolve, transposed_operands
from calib.backends.tvm.passes.groups import call_kernel
from calib.backends.tvm.passes.operands import Operands, choose_operands
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major
from calib.backends.tvm.passes.volumes import convolve, with_window
from calib.backends.tvm.sizes import Size, Sizes

_CONVOLUTIONS = [f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose")]


class Window(NamedTuple):
    """The geometry of a convolution that no kernel takes as it is: transposed, or in a volume."""

    slides: tuple[Slide, ...]
    is_transposed: bool


@dataclass(frozen=True)
class LayerGroup:
    """A `Group` whose inputs are the layer's, then its factors and its residual if it has them."""

    layer: Layer
    kind: str
    inputs: tuple[relax.Expr, ...]
    input_order: Order
    order: Order  # It ends with the channels.
    shape: Sizes
    name: str = ""
    # If it is set, the layer's own geometry means nothing until `emit` works it out.
    window: Window | None = None

    @property
    def has_kernel(self) -> bool:
        """False if too much was fused: a transposed layer's pixels are not yet in their places."""
        if self.window is None or not self.window.is_transposed:
            return True
        return not self.layer.has_residual and self.layer.factors in (
            0,
            1,
            self.layer.input_shape[0],
        )

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        return (self.input_order, self.order, self.order)[: len(inputs)]

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        x, *others = inputs

        def run(image: relax.Expr, layer: Layer) -> relax.Expr:
            kernel = build_kernel(layer, cpu)
            arguments = [image, *map(constant, kernel.constants)]
            if layer.factors:
                arguments.append(others[0].store(self.order, [layer.factors]))
            if layer.has_residual:
                arguments.append(others[-1].store(self.order, layer.output_shape))
            result = tensor_type(layer.output_shape, element_type(layer.output_grid))
            return call_kernel(x.builder, kernel, self.kind, arguments, result, name)

        if self.window is None:
            return run(x.store(self.input_order, self.layer.input_shape), self.layer)
        adapt = deconvolve if self.window.is_transposed else convolve
        return adapt(x.builder, x.store(self.input_order), self.layer, self.window.slides, run)


def start_layer(flow: Dataflow, call: relax.Expr) -> LayerGroup | None:
    """The call as a layer with nothing fused into it yet, or `None` if no kernel computes it."""
    operator = operator_of(call)
    if operator not in ("matmul", *_CONVOLUTIONS) or not flow.is_constant(call.args[1]):
        return None
    for tensor in (call, *call.args):
        shape = known_shape(tensor)
        if shape is None or 0 in shape or dtype_of(tensor) != "float32":
            return None
    return _dense(flow, call) if operator == "matmul" else _convolution(flow, call)


def _dense(flow: Dataflow, call: relax.Call) -> LayerGroup | None:
    """A matrix product as a layer: a 1x1 convolution over one row of pixels."""
    if call.args[1].ty.ndim != 2:
        return None
    x, weights = call.args
    *rows, depth = shape_of(x)
    order, operands = row_major(len(rows) + 1), choose_operands(flow, x, weights, (1, 0))
    layer = _layer(operands, 1, math.prod(rows), depth)
    return LayerGroup(layer, operands.kind, (operands.input,), order, order, shape_of(call))


def _convolution(flow: Dataflow, call: relax.Call) -> LayerGroup | None:
    attributes, rank = call.attrs, call.ty.ndim - 2
    axes, is_transposed = "DHW"[-rank:], str(operator_of(call)).endswith("_transpose")
    layouts = (attributes.data_layout, attributes.kernel_layout, attributes.out_layout)
    wanted = (f"N{axes}C", f"OI{axes}", f"N{axes}C")
    pads = np.reshape(list(map(int, attributes.padding)), (2, -1))
    if list(map(sorted, layouts)) != list(map(sorted, wanted)) or pads.min() < 0:
        return None
    input_order, weight_order, order = (
        tuple(map(layout.index, ours)) for layout, ours in zip(layouts, wanted, strict=True)
    )
    if is_transposed:
        operands = transposed_operands(flow, call, weight_order)
        pads[1] -= list(map(int, attributes.output_padding))
    else:
        operands = choose_operands(flow, call.args[0], call.args[1], weight_order)
    steps = (map(int, each) for each in (attributes.strides, attributes.dilation))
    slides = tuple(map(Slide, operands.weights.shape[2:], *steps, *pads.tolist()))
    batch, *extents, channels = (shape_of(call.args[0])[axis] for axis in input_order)
    layer = _layer(operands, batch, math.prod(extents), channels, int(attributes.groups))
    window = Window(slides, is_transposed) if is_transposed or rank == 3 else None
    if window is None:
        layer = with_window(layer, (batch, *extents, channels), slides)
    inputs = (operands.input,)
    return LayerGroup(layer, operands.kind, inputs, input_order, order, shape_of(call), "", window)


def _layer(operands: Operands, batch: Size, pixels: Size, channels: int, groups: int = 1) -> Layer:
    outputs, inputs, *window = operands.weights.shape
    is_dense = not window and operands.weight_scales is not None
    return (partial(Dense, blocks=operands.blocks) if is_dense else Layer)(
        input_shape=(batch, 1, pixels, channels),
        weights=operands.weights.reshape(outputs, inputs, -1, (1, *window)[-1]),
        bias=np.zeros(outputs, np.float32),
        groups=groups,
        input_grid=operands.encoding,
        weight_scales=operands.weight_scales,
    )
