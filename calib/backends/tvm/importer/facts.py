"""What is known of the symbolic sizes, and what a graph requires of them.

Where a graph is valid only if two sizes agree, or can be read in two ways, calib assumes what holds
at the opt shapes and records that condition. The built model tests each before it runs.
That is too early for a size that the data decides, so nothing is recorded or assumed of those.
"""

import math
from collections.abc import Mapping

from calib.backends.tvm import sizes
from calib.backends.tvm.sizes import Axis, Factor, Minimum, Quotient, Size, alone, evaluate

Bounds = tuple[float, float]

_USUAL_COUNT = 32  # For a size that the data decides. It only must not be special, as 0 and 1 are.


class NotSymbolicError(Exception):
    """The graph can be built only for fixed sizes."""


class Facts:
    def __init__(self, usual: Mapping[Axis, int], least: Mapping[Axis, int]) -> None:
        self._usual, self._least = usual, least
        self.known: dict[Factor, Size] = {}  # What has turned out to equal something simpler.
        self._zero: list[Size] = []
        self._not_negative: list[Size] = [alone(axis) - low for axis, low in least.items()]

    def settled(self, size: Size) -> Size:
        """The size in the simplest terms that are known."""
        return evaluate(size, alone, self.known) if self.known else size

    def usual(self, size: Size) -> int:
        return int(evaluate(size, lambda axis: self._usual.get(axis, _USUAL_COUNT)))

    @property
    def has_free_axes(self) -> bool:
        return bool(self._usual)

    def depends_on_data(self, *lengths: Size) -> bool:
        return not all(map(self.is_free, sizes.axes_in(*lengths)))

    def is_free(self, axis: Axis) -> bool:
        """Whether it belongs to an input, and does not depend on the data."""
        return axis in self._usual

    def bounds(self, size: Size) -> Bounds:
        low = high = 0.0
        for product, count in sizes.terms_of(size).items():
            term: Bounds = (count, count)
            for factor, power in product:
                for _ in range(power):
                    ends = [a * b if a and b else 0 for a in term for b in self._bounds_of(factor)]
                    term = min(ends), max(ends)
            low, high = low + term[0], high + term[1]
        return low, high

    def smaller(self, a: Size, b: Size) -> Size:
        low, high = self.bounds(self.settled(a - b))
        return self.settled(a if high <= 0 else b if low >= 0 else sizes.smaller(a, b))

    def larger(self, a: Size, b: Size) -> Size:
        return self.settled(a + b - self.smaller(a, b))

    def is_negative(self, size: Size) -> bool:
        """Whether the size is negative at the opt shapes.

        The same is then required at all others.
        """
        low, high = self.bounds(size)
        if self.depends_on_data(size) and low < 0 <= high:
            raise NotSymbolicError(f"the data decides whether {size} is negative")
        is_negative = self.usual(size) < 0
        self.require(-size - 1 if is_negative else size)
        return is_negative

    def require(self, size: Size) -> None:
        """Require that the size is not negative."""
        if self.bounds(size := self.settled(size))[0] < 0 and not self.depends_on_data(size):
            if self.usual(size) < 0:
                raise NotSymbolicError(f"{size} is negative at the opt shapes")
            self._not_negative.append(size)

    def equate(self, a: Size, b: Size) -> None:
        while (difference := self.settled(a - b)) != 0 and not self.depends_on_data(difference):
            if self.usual(difference) != 0:
                raise NotSymbolicError(f"the sizes {a} and {b} differ at the opt shapes")
            if not self._choose_minimum(difference) and not self._solve(difference):
                self._zero.append(difference)
                return

    def conditions(self) -> tuple[list[Size], list[Size]]:
        """The sizes that must be zero, and those that must not be negative."""
        zero = [x for x in dict.fromkeys(map(self.settled, self._zero)) if x != 0]
        settled = dict.fromkeys(map(self.settled, self._not_negative))
        rest = [x for x in settled if not isinstance(x, int)]
        return zero, [x for x in rest if not any(_is_stricter(other, x) for other in rest)]

    def _choose_minimum(self, size: Size) -> bool:
        """Resolve a minimum in the size to the side that is smaller at the opt shapes, if it has
        one.
        """
        minimum = next((x for x in sizes.factors_in(size) if isinstance(x, Minimum)), None)
        if minimum is not None:
            sides = minimum.left, minimum.right
            least, other = sorted(sides, key=lambda x: (self.usual(x), isinstance(x, int)))
            self.require(other - least)
            self.known[minimum] = least
        return minimum is not None

    def _solve(self, zero: Size) -> bool:
        """Express an axis by the others, if it is their sum."""
        for axis in reversed(sizes.axes_in(zero)):
            for value in (alone(axis) - zero, alone(axis) + zero):
                if axis not in sizes.axes_in(value) and self.bounds(value)[0] >= 0:
                    self.known[axis] = value
                    return True
        return False

    def _bounds_of(self, factor: Factor) -> Bounds:
        if isinstance(factor, Axis):
            return self._least.get(factor, 0), math.inf
        (low, high), (least, most) = self.bounds(factor.left), self.bounds(factor.right)
        if not isinstance(factor, Quotient):
            return min(low, least), min(high, most)
        if least == most > 0:
            low, high = (x // least if math.isfinite(x) else x for x in (low, high))
            return low, high
        return (0, high) if low >= 0 and least > 0 else (-math.inf, math.inf)


def _is_stricter(condition: Size, other: Size) -> bool:
    return isinstance(slack := other - condition, int) and slack > 0
