"""A layer's rounding as the arrays of a calibration file, where 4-bit weights take half a byte."""

from collections.abc import Mapping

import numpy as np

from calib.refine.adjustments import Rounding


def packed(rounding: Rounding) -> dict[str, np.ndarray]:
    arrays = {name: values for name, values in vars(rounding).items() if values is not None}
    if rounding.scales is not None:
        integers = arrays.pop("integers")
        low = integers.reshape(-1).view(np.uint8) & 15
        nibbles = low[::2].copy()
        nibbles[: len(low) // 2] |= low[1::2] << 4
        arrays |= {"nibbles": nibbles, "shape": np.array(integers.shape, np.int64)}
    return arrays


def unpacked(arrays: Mapping[str, np.ndarray]) -> Rounding:
    fields = dict(arrays)
    if "nibbles" in fields:
        nibbles, shape = fields.pop("nibbles").view(np.int8), fields.pop("shape")
        # Shifting a signed byte to the right carries its sign along.
        integers = np.stack([nibbles << 4 >> 4, nibbles >> 4], axis=1).reshape(-1)
        fields["integers"] = integers[: shape.prod()].reshape(shape)
    return Rounding(**fields)
