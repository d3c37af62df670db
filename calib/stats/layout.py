"""Along which axes a tensor holds the samples and the tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from calib.signature import Shape


class Place(NamedTuple):
    """An axis, which may merge two others. In [B*T, C], the samples are the `outer` one."""

    axis: int
    outer: bool = False

    def indices(self, shape: Shape, count: int) -> np.ndarray:
        """The sample or token index, out of `count`, of each value, in a form that broadcasts."""
        size = shape[self.axis]
        along = np.arange(size) // (size // count) if self.outer else np.arange(size) % count
        return along.reshape([-1 if axis == self.axis else 1 for axis in range(len(shape))])

    def fits(self, shape: Shape, count: int) -> bool:
        return (
            self.axis < len(shape)
            and 0 < count <= shape[self.axis]
            and (shape[self.axis] % count == 0)
        )


class Layout(NamedTuple):
    """The axes of a tensor's samples and tokens.

    Attention scores have two token axes, and a position table has no sample axis.
    """

    samples: Place | None
    tokens: tuple[Place, ...]

    def real(self, shape: Shape, mask: np.ndarray) -> np.ndarray | None:
        """Which values are not padding, in a form that broadcasts; `None` for an unexpected shape.

        `mask` is [samples, tokens], and true for a real token.
        """
        rows, length = mask.shape
        if not all(place.fits(shape, length) for place in self.tokens):
            return None
        if self.samples is None:
            mask, samples = np.asarray(mask.any(axis=0, keepdims=True)), np.zeros((), int)
        elif self.samples.fits(shape, rows):
            samples = self.samples.indices(shape, rows)
        else:
            return None
        real: np.ndarray = np.ones((), bool)
        for place in self.tokens:
            real = real & mask[samples, place.indices(shape, length)]
        return real

    def packed(self, values: np.ndarray, real: np.ndarray) -> np.ndarray:
        """The values without padding: [B, T, C] as [tokens, C], and [B, C, T] as [1, C, tokens]."""
        places = filter(None, (self.samples, *self.tokens))
        axes = list(dict.fromkeys(place.axis for place in places))
        front, sizes = list(range(len(axes))), [values.shape[axis] for axis in axes]
        rows = np.moveaxis(values, axes, front)[np.moveaxis(real, axes, front).reshape(sizes)]
        if sorted(axes) == front or len(self.tokens) > 1 or max(axes) < 2:
            return rows
        # A convolution still finds its channels, and each token's neighbours, where they were.
        return np.moveaxis(rows[(np.newaxis,) * (len(axes) - 1)], front, axes)


def possible_layouts(shape: Shape, rows: int, length: int) -> Iterator[Layout]:
    """Every way in which a tensor of this shape could hold the tokens once."""
    for tokens in _places(shape, length):
        for samples in _places(shape, rows) if rows > 1 else [None]:
            is_apart = samples is None or samples.axis != tokens.axis
            is_flat = samples == (tokens.axis, not tokens.outer)
            if is_apart or (is_flat and shape[tokens.axis] == rows * length):
                yield Layout(samples, (tokens,))


def _places(shape: Shape, count: int) -> list[Place]:
    whole = [Place(axis) for axis in range(len(shape)) if Place(axis).fits(shape, count)]
    return whole + [Place(each.axis, outer=True) for each in whole if shape[each.axis] > count]
