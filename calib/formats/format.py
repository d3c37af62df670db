"""The ways to store a tensor, and the pairs of them that users name for a layer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from calib.errors import OptionError

SCHEMES = ("asymmetric", "symmetric")


@dataclass(frozen=True)
class Format:
    """How one tensor is stored.

    Attributes:
        dtype: The name of the integer type.
        per_channel: Whether each channel has a scale of its own, or one serves the whole tensor.
        symmetric: Whether zero lies in the middle of the type, or wherever suits the values.
        paired: Whether neighbouring weights are kept small enough for a CPU without VNNI.
        dynamic: Whether each token or sample gets a scale of its own, as the model runs.
    """

    dtype: str
    per_channel: bool = False
    symmetric: bool = True
    paired: bool = False
    dynamic: bool = False

    def __str__(self) -> str:
        """Such as `int8 per_channel symmetric`. It stays the same when formats gain a field."""
        return " ".join(
            [self.dtype, *(name for name, value in vars(self).items() if value is True)]
        )

    @property
    def levels(self) -> tuple[int, int]:
        """The smallest and the largest integer."""
        info = np.iinfo(self.dtype)
        return int(info.min), int(info.max)

    @property
    def middle(self) -> int:
        """The integer that stands for zero if the format is symmetric."""
        return (sum(self.levels) + 1) // 2

    def signed(self) -> Format:
        """The same levels, counted from below zero."""
        return replace(self, dtype=self.dtype.removeprefix("u"))

    def unsigned(self) -> Format:
        """The same levels, counted from zero."""
        return replace(self, dtype=f"u{self.signed().dtype}")

    def under(self, scheme: str) -> Format:
        """What an activation's format becomes under a scheme."""
        if scheme not in SCHEMES:
            raise OptionError(f"unknown scheme {scheme!r}; choose from {', '.join(SCHEMES)}")
        if scheme == "symmetric":
            return replace(self.signed(), symmetric=True)
        return replace(self.unsigned(), symmetric=False)


INT8 = Format("int8")
UINT8 = INT8.under("asymmetric")
INT8_WEIGHTS = Format("int8", per_channel=True)
PAIRED_WEIGHTS = replace(INT8_WEIGHTS, paired=True)


@dataclass(frozen=True)
class LayerFormat:
    """The formats of a layer's weights and of its input. `None` leaves that tensor in float."""

    name: str
    weights: Format | None = field(repr=False)
    input: Format | None = field(repr=False)

    def __str__(self) -> str:
        return self.name


W8A8 = LayerFormat("w8a8", INT8_WEIGHTS, INT8)
W8A8_DYNAMIC = LayerFormat("w8a8-dynamic", INT8_WEIGHTS, Format("int8", dynamic=True))
W8A16 = LayerFormat("w8a16", INT8_WEIGHTS, Format("int16"))
W8 = LayerFormat("w8", INT8_WEIGHTS, None)
FLOAT = LayerFormat("float", None, None)
LAYER_FORMATS = {each.name: each for each in (W8A8, W8A8_DYNAMIC, W8A16, W8, FLOAT)}
