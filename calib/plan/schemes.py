"""How real numbers map to 8-bit integers."""

from dataclasses import dataclass

import numpy as np

from calib.errors import OptionError

SCHEMES = ("asymmetric", "symmetric")

# The product of two scales must still be a normal float32.
_SMALLEST_SCALE = 2.0**-60
# Half of int32 is left for the sum of products that the bias is added to.
_LARGEST_BIAS = 2.0**30


@dataclass(frozen=True)
class QParams:
    """A grid of integers, on which `q` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: np.dtype

    @property
    def limits(self) -> tuple[float, float]:
        """The smallest and largest real number on the grid."""
        info = np.iinfo(self.dtype)
        return (info.min - self.zero_point) * self.scale, (info.max - self.zero_point) * self.scale

    def unsigned(self) -> "QParams":
        """The same grid as uint8, which x86 multiplies faster."""
        offset = -int(np.iinfo(self.dtype).min)
        return QParams(self.scale, self.zero_point + offset, np.dtype(np.uint8))


def activation_qparams(low: float, high: float, scheme: str) -> QParams:
    """The grid that covers a range."""
    if scheme not in SCHEMES:
        raise OptionError(f"unknown scheme {scheme!r}; choose from {', '.join(SCHEMES)}")
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:
        high = 1.0  # Any scale holds a tensor of zeros; an ordinary one keeps biases precise.
    if scheme == "symmetric":
        return QParams(_as_scale(max(-low, high) / 127), 0, np.dtype(np.int8))
    step = max((high - low) / 255, _SMALLEST_SCALE)
    return QParams(_as_scale(step), round(-low / step), np.dtype(np.uint8))


def weight_scales(weights: np.ndarray, axis: int) -> np.ndarray:
    """One symmetric scale for each channel along `axis`."""
    others = tuple(each for each in range(weights.ndim) if each != axis)
    largest = np.maximum(weights.max(axis=others), -weights.min(axis=others)).astype(np.float64)
    largest[largest == 0] = largest.max() or 1.0
    return np.maximum(largest / 127, _SMALLEST_SCALE).astype(np.float32)


def make_room_for_bias(scales: np.ndarray, bias: np.ndarray, input_scale: float) -> np.ndarray:
    """Widen the scales of channels whose bias would overflow int32."""
    needed = np.abs(bias.astype(np.float64)) / (input_scale * _LARGEST_BIAS)
    return np.maximum(scales, needed).astype(np.float32)


def round_weights(weights: np.ndarray, scales: np.ndarray, axis: int) -> np.ndarray:
    """The nearest int8 weights; halves go to the even neighbour."""
    shape = [-1 if each == axis else 1 for each in range(weights.ndim)]
    steps = weights / scales.reshape(shape)
    return np.rint(steps, out=steps).clip(-127, 127, out=steps).astype(np.int8)


def _as_scale(step: float) -> float:
    return float(np.float32(max(step, _SMALLEST_SCALE)))
