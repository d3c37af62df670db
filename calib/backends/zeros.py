"""Padding an array, and telling a mask of zeros and ones from other values."""

import numpy as np

from calib.signature import Shape


def with_zeros(array: np.ndarray, shape: Shape) -> np.ndarray:
    return surround(array, np.zeros(shape, array.dtype))


def surround(array: np.ndarray, padding: np.ndarray) -> np.ndarray:
    padding[tuple(map(slice, array.shape))] = array
    return padding


def may_be_mask(array: np.ndarray) -> bool:
    # The first few values settle it for most arrays, and this runs on every call.
    return all(((part == 0) | (part == 1)).all() for part in (array.flat[:64], array))
