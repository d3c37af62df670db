"""Convolutions and matrix products with constant weights, as the kernels describe them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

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
from calib.backends.tvm.passes.groups import call_kernel
from calib.backends.tvm.passes.operands import choose_operands
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major
from calib.backends.tvm.sizes import Sizes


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

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        return (self.input_order, self.order, self.order)[: len(inputs)]

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        layer, (x, *others) = self.layer, inputs
        kernel = build_kernel(layer, cpu)
        arguments = [x.store(self.input_order, layer.input_shape), *map(constant, kernel.constants)]
        if layer.factors:
            arguments.append(others[0].store(self.order, [layer.factors]))
        if layer.has_residual:
            arguments.append(others[-1].store(self.order, layer.output_shape))
        result = tensor_type(layer.output_shape, element_type(layer.output_grid))
        return call_kernel(x.builder, kernel, self.kind, arguments, result, name)


def start_layer(flow: Dataflow, call: relax.Expr) -> LayerGroup | None:
    """The call as a layer with nothing fused into it yet, or `None` if no kernel computes it."""
    operator = operator_of(call)
    if operator not in ("matmul", "nn.conv1d", "nn.conv2d") or not flow.is_constant(call.args[1]):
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
    *rows, depth = shape_of(call.args[0])
    order = row_major(len(rows) + 1)
    return _group(flow, call, (order, (1, 0), order), input_shape=(1, 1, math.prod(rows), depth))


def _convolution(flow: Dataflow, call: relax.Call) -> LayerGroup | None:
    """A convolution as a layer. A 1-D one becomes 2-D, with height 1."""
    attributes, axes = call.attrs, "HW" if operator_of(call) == "nn.conv2d" else "W"
    layouts = (attributes.data_layout, attributes.kernel_layout, attributes.out_layout)
    wanted = (f"N{axes}C", f"OI{axes}", f"N{axes}C")
    pads = list(attributes.padding)
    if list(map(sorted, layouts)) != list(map(sorted, wanted)) or min(pads) < 0:
        return None
    orders = [tuple(map(layout.index, ours)) for layout, ours in zip(layouts, wanted, strict=True)]
    batch, *extents, channels = (shape_of(call.args[0])[axis] for axis in orders[0])

    def pair(numbers: Sequence[int], filler: int) -> tuple[int, ...]:
        return (filler, *map(int, numbers))[-2:]

    return _group(
        flow,
        call,
        orders,
        input_shape=(batch, *(1, *extents)[-2:], channels),
        strides=pair(attributes.strides, 1),
        pads=(*pair(pads[: len(axes)], 0), *pair(pads[len(axes) :], 0)),
        dilations=pair(attributes.dilation, 1),
        groups=int(attributes.groups),
    )


def _group(flow: Dataflow, call: relax.Call, orders: Sequence[Order], **form: Any) -> LayerGroup:
    """Make the layer, given the kernel's axis `orders` for the input, weights and result."""
    input_order, weight_order, order = orders
    operands = choose_operands(flow, call.args[0], call.args[1], weight_order)
    outputs, inputs, *window = operands.weights.shape
    is_dense = not window and operands.weight_scales is not None
    layer = (partial(Dense, blocks=operands.blocks) if is_dense else Layer)(
        weights=operands.weights.reshape(outputs, inputs, *(1, 1, *window)[-2:]),
        bias=np.zeros(outputs, np.float32),
        input_grid=operands.encoding,
        weight_scales=operands.weight_scales,
        **form,
    )
    return LayerGroup(layer, operands.kind, (operands.input,), input_order, order, shape_of(call))
