"""The quantization that follows a normalisation or attention, done as the kernel stores."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import ROUNDER
from calib.backends.tvm.kernels.program import (
    Expr,
    Program,
    cast,
    lanes_of,
    load,
    splat,
    vector_type,
)
from calib.formats import Encoding


@dataclass(frozen=True)
class Rounding:
    """`quantize(x * gains)`, to uint8 or int16."""

    grid: Encoding
    gains: np.ndarray  # Along the last axis.

    @property
    def per_step(self) -> np.ndarray:
        """The factors that bring `x` into steps of the grid."""
        return self.gains.astype(np.float64) / self.grid.scale


class Rounder:
    """Declares a grid among a kernel's constants, and rounds to it."""

    def __init__(self, program: Program, grid: Encoding) -> None:
        bounds = [level - grid.zero_point for level in grid.format.levels]
        table = program.constant("grid", np.array([*bounds, grid.zero_point], np.float32))
        self._least, self._most, zero_point = (load(table, i) for i in range(3))
        self._zero_point, self._dtype = cast("int32", zero_point), grid.format.dtype

    def __call__(self, steps: Expr) -> Expr:
        lanes = lanes_of(steps)
        bounded = tirx.Min(splat(self._most, lanes), tirx.Max(splat(self._least, lanes), steps))
        bits = tirx.reinterpret(vector_type("int32", lanes), bounded + ROUNDER)
        return cast(self._dtype, bits) + splat(cast(self._dtype, self._zero_point), lanes)
