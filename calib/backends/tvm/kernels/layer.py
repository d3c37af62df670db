"""What the graph asks of the kernels: one convolution, with everything that is fused into it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from calib.formats import Encoding


@dataclass(frozen=True)
class Layer:
    """`clamp(convolution(x) + bias + residual)` on NHWC tensors.

    A dense layer is a 1x1 convolution. Each tensor is uint8 where it has a grid, else float32.
    """

    input_shape: tuple[int, int, int, int]
    weights: np.ndarray  # OIHW: int8 if the input has a grid, else float32.
    bias: np.ndarray  # float32, one per output channel.
    strides: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # Top, left, bottom, right.
    dilations: tuple[int, int] = (1, 1)
    groups: int = 1
    input_grid: Encoding | None = None
    weight_scales: np.ndarray | None = None  # One per output channel, for int8 weights.
    has_residual: bool = False  # The residual has the output's shape.
    residual_grid: Encoding | None = None
    # If given, GELU comes before the clamp, and each channel is then multiplied by its gain.
    gelu_gains: np.ndarray | None = None
    clamp: tuple[float, float] = (-math.inf, math.inf)
    output_grid: Encoding | None = None

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        def extent(axis: int) -> int:
            padded = self.input_shape[1 + axis] + self.pads[axis] + self.pads[2 + axis]
            window = (self.weights.shape[2 + axis] - 1) * self.dilations[axis] + 1
            return (padded - window) // self.strides[axis] + 1

        return self.input_shape[0], extent(0), extent(1), self.weights.shape[0]


class Kernel(NamedTuple):
    """A scheduled PrimFunc, called as `function(x, *constants, [residual,] output)`."""

    function: Any
    constants: list[np.ndarray]
