"""What the graph asks of the kernels: one convolution, with everything that is fused into it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calib.backends.tvm.sizes import Size
from calib.formats import Encoding

Bound = float | np.ndarray  # For all channels, or one for each.


@dataclass(frozen=True)
class Layer:
    """`clamp(gains * activation(convolution(x) * factors + bias + residual))` on NHWC tensors.

    A dense layer is a 1x1 convolution. A `*_grid` is a tensor's `Encoding`, in uint8 or int16, or
    `None` for float32.
    """

    input_shape: tuple[Size, Size, Size, int]
    weights: np.ndarray  # OIHW: int8 if they have scales, else float32.
    bias: np.ndarray  # float32, one per output channel.
    strides: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # Top, left, bottom, right.
    dilations: tuple[int, int] = (1, 1)
    groups: int = 1
    input_grid: Encoding | None = None  # If it is int16, its zero-point is 0.
    weight_scales: np.ndarray | None = None  # One per output channel, for int8 weights.
    # The number of dynamic scales, each for an equal run of pixels: a row or a sample.
    factors: Size = 0
    has_residual: bool = False  # The residual has the output's shape.
    residual_grid: Encoding | None = None
    is_gated: bool = False  # If so, the residual is float32, and multiplies the sum.
    activation: str | None = None  # A name in `functions.ACTIVATIONS`.
    gains: np.ndarray | None = None  # One per output channel.
    clamp: tuple[Bound, Bound] = (-math.inf, math.inf)
    output_grid: Encoding | None = None

    @property
    def is_clamped(self) -> bool:
        return bool(np.any(self.clamp[0] > -math.inf) or np.any(self.clamp[1] < math.inf))

    @property
    def ends_in_sum(self) -> bool:
        """Whether nothing follows the bias and the residual, except perhaps quantization."""
        return not (self.activation or self.is_gated or self.is_clamped) and self.gains is None

    @property
    def output_shape(self) -> tuple[Size, Size, Size, int]:
        def extent(axis: int) -> Size:
            padded = self.input_shape[1 + axis] + self.pads[axis] + self.pads[2 + axis]
            window = (self.weights.shape[2 + axis] - 1) * self.dilations[axis] + 1
            return (padded - window) // self.strides[axis] + 1

        return self.input_shape[0], extent(0), extent(1), self.weights.shape[0]


class Kernel(NamedTuple):
    """A scheduled PrimFunc. A layer's takes `(*sizes, x, *constants, [factors,] [residual,] y)`."""

    function: Any
    constants: list[np.ndarray]
    sizes: tuple[Any, ...] = ()  # The symbolic variables that it needs.
