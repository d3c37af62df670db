"""Conv, Gemm and MatMul as kernels, which take in the bias, residual and clamp that follow them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.graph.tensors import (
    Order,
    Tensor,
    channels_last,
    constant,
    reshape,
    row_major,
)
from calib.backends.tvm.kernels import build_kernel
from calib.backends.tvm.kernels.layer import Grid, Kernel, Layer
from calib.signature import Shape

LAYER = "calib.layer"  # The attribute that marks a kernel. "int8", "float32" or "attention".

_UNCLAMPED = (-math.inf, math.inf)


class Weights(NamedTuple):
    """A constant in symmetric int8. `scales` has its rank, and broadcasts against it."""

    levels: np.ndarray
    scales: np.ndarray

    def dequantized(self) -> np.ndarray:
        return self.levels * self.scales


@dataclass(frozen=True)
class OpenLayer:
    """A layer that is not emitted yet. Each `with_` method gives `None` if it cannot fuse."""

    layer: Layer
    input: Tensor
    order: Order  # Of input and output alike. It ends with the channels.
    shape: Shape
    name: str
    residual: Tensor | None = None

    def with_bias(self, bias: np.ndarray) -> OpenLayer | None:
        by_channel = self._by_channel(bias)
        if self.residual is not None or self.layer.clamp != _UNCLAMPED or by_channel is None:
            return None
        return replace(self, layer=replace(self.layer, bias=self.layer.bias + by_channel))

    def takes_residual(self, shape: Shape) -> bool:
        return self.residual is None and self.layer.clamp == _UNCLAMPED and shape == self.shape

    def with_residual(self, residual: Tensor) -> OpenLayer:
        layer = replace(self.layer, has_residual=True, residual_grid=residual.grid)
        return replace(self, layer=layer, residual=residual)

    def with_clamp(self, low: float, high: float) -> OpenLayer | None:
        if self.layer.clamp != _UNCLAMPED or not low <= high:
            return None
        return replace(self, layer=replace(self.layer, clamp=(low, high)))

    def with_gelu(self, gains: np.ndarray) -> OpenLayer | None:
        """GELU, and then a factor for each channel or one for all."""
        by_channel = self._by_channel(gains)
        if self.layer.clamp != _UNCLAMPED or by_channel is None:
            return None
        return replace(self, layer=replace(self.layer, gelu_gains=by_channel))

    def _by_channel(self, array: np.ndarray) -> np.ndarray | None:
        """An array that is broadcast against the output, if it varies only by channel."""
        if array.ndim > len(self.shape):
            return None
        channels = ((1,) * (len(self.shape) - array.ndim) + array.shape)[self.order[-1]]
        if array.size != channels or channels not in (1, self.layer.bias.size):
            return None
        return np.broadcast_to(array.ravel(), self.layer.bias.shape)

    def emit(self, cpu: Cpu, grid: Grid | None = None) -> Tensor:
        """Call the kernel. It gives uint8 elements on `grid`, or float32 without one."""
        builder, layer = self.input.builder, replace(self.layer, output_grid=grid)
        kernel = build_kernel(layer, cpu)
        arguments = [self.input.store(self.order, layer.input_shape)]
        arguments += map(constant, kernel.constants)
        if self.residual is not None:
            arguments.append(self.residual.store(self.order, layer.output_shape))
        precision = "float32" if layer.input_grid is None else "int8"
        result = relax.TensorType(layer.output_shape, "float32" if grid is None else "uint8")
        data = call_kernel(builder, kernel, precision, arguments, result, self.name)
        data = reshape(builder, data, [self.shape[axis] for axis in self.order])
        return Tensor.stored(builder, data, self.order)


def call_kernel(
    builder: relax.BlockBuilder,
    kernel: Kernel,
    kind: str,
    arguments: list[relax.Expr],
    result: relax.TensorType,
    node: str,
) -> relax.Expr:
    function = kernel.function.without_attr("global_symbol").with_attr(LAYER, kind)
    name = builder.add_func(function, f"layer_{kind}")  # Equal functions are added once.
    return builder.emit(relax.call_tir(name, arguments, result), node)


def open_layer(node: ir.Node, x: Tensor, weights: np.ndarray | Weights) -> OpenLayer | None:
    """The node without its bias, or `None` if no kernel computes it."""
    values = weights.levels if isinstance(weights, Weights) else weights
    if (x.grid is None and x.dtype != "float32") or 0 in x.shape or values.size == 0:
        return None
    if node.op_type == "Conv":
        return _convolution(node, x, weights) if x.rank in (3, 4) else None
    return _dense(node, x, weights) if values.ndim == 2 else None


def _convolution(node: ir.Node, x: Tensor, weights: np.ndarray | Weights) -> OpenLayer:
    """A 1-D convolution is a 2-D one of height 1."""
    missing = 4 - x.rank

    def pair(numbers: Shape, filler: int) -> tuple[int, int]:
        first, second = (*[filler] * missing, *numbers)
        return first, second

    def attribute(name: str) -> tuple[int, int]:
        return pair(tuple(node.attributes.get_ints(name, [1] * (x.rank - 2))), 1)

    x, values, scales = _operands(x, weights, output_axis=0)
    pads = tuple(node.attributes.get_ints("pads", [0] * 2 * (x.rank - 2)))
    values = values.reshape(*values.shape[:2], *pair(values.shape[2:], 1))
    layer = Layer(
        input_shape=(x.shape[0], *pair(x.shape[2:], 1), x.shape[1]),
        weights=values,
        bias=np.zeros(len(values), np.float32),
        strides=attribute("strides"),
        pads=(*pair(pads[: x.rank - 2], 0), *pair(pads[x.rank - 2 :], 0)),
        dilations=attribute("dilations"),
        groups=node.attributes.get_int("group", 1),
        input_grid=x.grid,
        weight_scales=scales,
    )
    batch, *extents, channels = layer.output_shape
    shape = (batch, channels, *extents[missing:])
    return OpenLayer(layer, x, channels_last(x.rank), shape, node.name or node.op_type)


def _dense(node: ir.Node, x: Tensor, weights: np.ndarray | Weights) -> OpenLayer:
    if node.attributes.get_int("transA", 0):
        x = x.transposed((1, 0))
    x, values, scales = _operands(x, weights, 0 if node.attributes.get_int("transB", 0) else 1)
    alpha = np.float32(node.attributes.get_float("alpha", 1.0))
    if scales is not None:
        scales = scales * alpha
    elif alpha != 1:
        values = values * alpha
    layer = Layer(
        input_shape=(1, 1, math.prod(x.shape[:-1]), x.shape[-1]),
        weights=values[:, :, None, None],
        bias=np.zeros(len(values), np.float32),
        input_grid=x.grid,
        weight_scales=scales,
    )
    shape = (*x.shape[:-1], len(values))
    return OpenLayer(layer, x, row_major(x.rank), shape, node.name or node.op_type)


def _operands(
    x: Tensor, weights: np.ndarray | Weights, output_axis: int
) -> tuple[Tensor, np.ndarray, np.ndarray | None]:
    """Both factors in 8 bits, with a scale per output, or else both in float. Outputs go first."""
    if isinstance(weights, Weights):
        levels, scales = (np.moveaxis(array, output_axis, 0) for array in weights)
        if x.grid is not None and scales.size == len(scales):
            return x, levels, np.broadcast_to(scales.ravel(), len(levels)).copy()
        weights = weights.dequantized()
    return x.dequantized(), np.moveaxis(weights, output_axis, 0), None
