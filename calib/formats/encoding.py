"""A format with its scales: the one place where numbers are quantized and dequantized."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from calib.formats.blocks import block_extremes, in_half_precision, spread
from calib.formats.format import Format
from calib.formats.pairs import smallest_paired_scales

# The product of two scales must still be a normal float32.
_SMALLEST_SCALE = 2.0**-60
_ROWS_AT_ONCE = 256  # Large matrices are quantized in slices, which every block size divides.


@dataclass(frozen=True, eq=False)
class Encoding:
    """Integers of a format, of which `q` stands for `(q - zero_point) * scale`.

    Attributes:
        format: The integers' type, and how the scales were chosen.
        scale: A number, or a float32 array with one for each channel or block.
        zero_point: The integer that stands for zero.
        axis: The axis of the channels, if each has a scale, or that along which blocks lie.
    """

    format: Format
    scale: Any
    zero_point: int
    axis: int | None = None

    @staticmethod
    def covering(format: Format, low: float, high: float) -> Encoding:
        """The per-tensor encoding whose range covers `low`, `high` and zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        if low == high:
            high = 1.0  # Any scale holds a tensor of zeros; an ordinary one keeps biases precise.
        least, most = format.levels
        if format.symmetric:
            step = max(max(-low, high) / (most - format.middle), _SMALLEST_SCALE)
            return Encoding(format, float(np.float32(step)), format.middle)
        step = max((high - low) / (most - least), _SMALLEST_SCALE)
        return Encoding(format, float(np.float32(step)), least + round(-low / step))

    @staticmethod
    def of_weights(format: Format, weights: np.ndarray, axis: int) -> Encoding:
        """The encoding with the smallest scales that clip no weight. Outputs lie along `axis`."""
        if format.block_size:
            return Encoding._of_blocks(format, weights, 1 - axis, format.block_size)
        others = tuple(each for each in range(weights.ndim) if each != axis)
        largest = np.maximum(weights.max(axis=others), -weights.min(axis=others)).astype(np.float64)
        largest[largest == 0] = largest.max() or 1.0
        steps = largest / (format.levels[1] - format.middle)
        scales = np.maximum(steps, _SMALLEST_SCALE).astype(np.float32)
        if format.paired:
            scales = np.maximum(scales, smallest_paired_scales(weights, axis))
        if format.per_channel:
            return Encoding(format, scales, format.middle, axis)
        return Encoding(format, float(scales.max()), format.middle)

    @staticmethod
    def _of_blocks(format: Format, matrix: np.ndarray, axis: int, size: int) -> Encoding:
        """Block scales. If they may be negative, each block's largest weight maps to -8, not 7."""
        (low, high), (least, most) = block_extremes(matrix, axis, size), format.levels
        if format.positive_scales:
            steps = np.maximum(low / least, high / most)
        else:
            steps = np.where(-low >= high, low, high) / least
        steps[np.abs(steps) < _SMALLEST_SCALE] = np.abs(steps).max() or 1.0
        return Encoding(format, in_half_precision(steps), 0, axis)

    @property
    def dtype(self) -> np.dtype:
        """The type of what `round` gives, in which 4-bit integers take a byte each."""
        if not self.format.is_integer:
            return np.dtype(ml_dtypes.float8_e4m3fn)
        return np.dtype(self.format.dtype.replace("int4", "int8"))

    @property
    def limits(self) -> tuple[float, float]:
        """The smallest and largest real number that it holds."""
        least, most = self.format.levels
        return (least - self.zero_point) * self.scale, (most - self.zero_point) * self.scale

    def unsigned(self) -> Encoding:
        """The same real numbers as unsigned integers, which x86 multiplies faster."""
        zero_point = self.zero_point - self.format.levels[0]
        return Encoding(self.format.unsigned(), self.scale, zero_point, self.axis)

    def in_steps(self, values: np.ndarray) -> np.ndarray:
        """The values in units of their scales."""
        return values / self._scales_for(values)

    def round(self, values: np.ndarray) -> np.ndarray:
        """Quantize to the nearest levels. Ties go to the even neighbour, as in ONNX."""
        steps = np.asarray(self.in_steps(values))
        if self.format.is_integer:
            np.rint(steps, out=steps)
            steps += self.zero_point
        return steps.clip(*self.format.levels, out=steps).astype(self.dtype)

    def restore(self, integers: np.ndarray) -> np.ndarray:
        """Dequantize: the float32 values that the integers stand for."""
        values = integers.astype(np.float32)
        values -= self.zero_point
        values *= self._scales_for(integers)
        return values

    def _of_rows(self, rows: slice) -> Encoding:
        """The encoding of some rows of a matrix. The slice must not cut through a block."""
        size = self.format.block_size
        if self.axis != 0 and not size:
            return self
        step = size if size and self.axis == 0 else 1
        return replace(self, scale=self.scale[rows.start // step : rows.stop // step])

    def _scales_for(self, values: np.ndarray) -> np.ndarray:
        if self.format.block_size and self.axis is not None:
            return spread(self.scale, self.axis, self.format.block_size, values.shape[self.axis])
        shape = [-1 if each == self.axis else 1 for each in range(values.ndim)]
        return np.asarray(self.scale, np.float32).reshape(shape)

    @property
    def _identity(self) -> tuple[object, ...]:
        scales = np.asarray(self.scale, np.float64).tobytes()
        return self.format.dtype, scales, self.zero_point, self.axis, self.format.block_size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


class Stored(NamedTuple):
    """Weights as a file holds them."""

    encoding: Encoding
    integers: np.ndarray

    @staticmethod
    def nearest(encoding: Encoding, weights: np.ndarray) -> Stored:
        """Round weights to nearest. A block encoding that has no scales yet gets them here."""
        if encoding.scale is None and encoding.axis is not None:
            encoding = Encoding.of_weights(encoding.format, weights, 1 - encoding.axis)
        if weights.ndim != 2:
            return Stored(encoding, encoding.round(weights))
        integers = np.empty(weights.shape, encoding.dtype)
        for start in range(0, len(weights), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            integers[rows] = encoding._of_rows(rows).round(weights[rows])
        return Stored(encoding, integers)


class QParams(Encoding):
    """An `Encoding` with one scale, given by its `scale`, `zero_point` and `dtype`."""

    def __init__(self, scale: float, zero_point: int, dtype: Any) -> None:
        name = np.dtype(dtype).name
        super().__init__(
            Format(name, symmetric=zero_point == Format(name).middle), scale, zero_point
        )

    def __repr__(self) -> str:
        return f"QParams(scale={self.scale}, zero_point={self.zero_point}, dtype={self.dtype!r})"
