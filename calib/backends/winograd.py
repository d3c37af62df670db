"""Winograd's transforms for 3x3 convolution, scaled so that every number is an integer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Line = list[Any]  # Vectors, as expressions of either generation of TVM.
Times = Callable[[Any, int], Any]  # Multiplies one by a number, and keeps its type.


@dataclass(frozen=True)
class Transform:
    """`outputs(weights @ g * inputs(d))` is `gain` times the convolution of `d` and `g`.

    Applied down and across, transformed uint8 inputs and int8 weights still fit 16 bits.
    """

    size: int  # Outputs along one side of a patch.
    gain: int
    weights: tuple[tuple[int, int, int], ...]
    inputs: Callable[[Line, Times], Line]
    outputs: Callable[[Line, Times], Line]

    @property
    def points(self) -> int:
        """Inputs along one side of a patch."""
        return self.size + 2

    @property
    def shift(self) -> int:
        """The number of factors of two in the gain of both directions."""
        return (self.gain**2 & -(self.gain**2)).bit_length() - 1

    @property
    def inverse(self) -> int:
        """Multiplying by this, modulo 2**32, divides by the rest of that gain."""
        return pow(self.gain**2 >> self.shift, -1, 2**32)

    def is_exact(self, weights: np.ndarray) -> bool:
        """Whether every possible sum fits the bits that remain of 32 after the shift."""
        signed = (weights.clip(0, None), weights.clip(None, 0))
        largest = max(abs(part.sum(axis=(1, 2, 3), dtype=np.int64)).max() for part in signed)
        return bool(255 * largest < 2 ** (31 - self.shift))

    def weight_matrices(self, weights: np.ndarray) -> np.ndarray:
        """OIHW to [point, output, input]."""
        both_ways = np.kron(self.weights, self.weights).astype(np.float32)  # Exact, and fast.
        # As many small products, so that BLAS starts no threads to compete with the compiler's.
        points = both_ways @ weights.reshape(*weights.shape[:2], 9).astype(np.float32).swapaxes(
            1, 2
        )
        return points.astype(np.int16).swapaxes(0, 1)


def _inputs_2(d: Line, times: Times) -> Line:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _outputs_2(m: Line, times: Times) -> Line:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _inputs_4(d: Line, times: Times) -> Line:
    even, odd = d[4] - d[2], d[3] - d[1]
    far_even, far_odd = d[4] - times(d[2], 4), d[3] - times(d[1], 4)
    return [
        times(d[0] - d[2], 4) + even,
        far_even + far_odd,
        far_even - far_odd,
        even + times(odd, 2),
        even - times(odd, 2),
        d[5] - d[3] - times(odd, 4),
    ]


def _outputs_4(m: Line, times: Times) -> Line:
    near_sum, near_gap = times(m[1] + m[2], 2), times(m[1] - m[2], 2)
    far_sum, far_gap = m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_sum + far_sum,
        near_gap + times(far_gap, 2),
        near_sum + times(far_sum, 4),
        near_gap + times(far_gap, 8) + times(m[5], 4),
    ]


F2 = Transform(2, 2, ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)), _inputs_2, _outputs_2)
# Inputs grow 10 times each way and weights 7 times: 25,500 and 6,272 at most.
F4 = Transform(
    4,
    24,
    ((6, 0, 0), (-2, -2, -2), (-2, 2, -2), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
    _inputs_4,
    _outputs_4,
)
