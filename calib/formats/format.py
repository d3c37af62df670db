"""The ways to store a tensor, and the pairs of them that users name for a layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calib.errors import OptionError

SCHEMES = ("asymmetric", "symmetric")
BLOCK_SIZES, DEFAULT_BLOCK_SIZE = (16, 32, 64, 128, 256), 32
_E4M3 = "float8_e4m3fn"
_LEVELS = {"int4": (-8, 7), "uint4": (0, 15), _E4M3: (-448, 448)}  # NumPy lacks these types.


@dataclass(frozen=True)
class Format:
    """How one tensor is stored.

    Attributes:
        dtype: The name of the type, such as `"int8"`, `"int4"` or `"float8_e4m3fn"`.
        per_channel: Whether each channel has a scale of its own, or one serves the whole tensor.
        symmetric: Whether zero lies in the middle of the type, or wherever suits the values.
        paired: Whether neighbouring weights are kept small enough for a CPU without VNNI.
        dynamic: Whether each token or sample gets a scale of its own, as the model runs.
        block_size: How many weights share a scale, along the axis that is summed over.
        positive_scales: Whether blocks do without negative scales, which reach one level more.
    """

    dtype: str
    per_channel: bool = False
    symmetric: bool = True
    paired: bool = False
    dynamic: bool = False
    block_size: int | None = None
    positive_scales: bool = False

    def __str__(self) -> str:
        """Such as `int8 per_channel symmetric`. It stays the same when formats gain a field."""
        flags = [name for name, value in vars(self).items() if value is True]
        blocks = [f"block_size={self.block_size}"] if self.block_size else []
        return " ".join([self.dtype, *flags, *blocks])

    @property
    def is_integer(self) -> bool:
        """Whether its levels are evenly spaced, as those of an 8-bit float are not."""
        return self.dtype != _E4M3

    @property
    def levels(self) -> tuple[int, int]:
        """The smallest and the largest number of the type."""
        if self.dtype in _LEVELS:
            return _LEVELS[self.dtype]
        info = np.iinfo(self.dtype)
        return int(info.min), int(info.max)

    @property
    def middle(self) -> int:
        """The integer that stands for zero if the format is symmetric."""
        return (sum(self.levels) + 1) // 2

    def signed(self) -> Format:
        """The signed version of this format."""
        return replace(self, dtype=self.dtype.removeprefix("u"))

    def unsigned(self) -> Format:
        """The unsigned version of this format."""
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
E4M3 = Format(_E4M3)


@dataclass(frozen=True)
class LayerFormat:
    """The formats of a layer's weights and of its input. `None` leaves that tensor in float."""

    name: str
    weights: Format | None = field(repr=False)
    input: Format | None = field(repr=False)
    on_request: bool = field(default=False, repr=False)  # Whether `"auto"` never chooses it.

    def __str__(self) -> str:
        return self.name


W8A8 = LayerFormat("w8a8", INT8_WEIGHTS, INT8)
W8A8_DYNAMIC = LayerFormat("w8a8-dynamic", INT8_WEIGHTS, Format("int8", dynamic=True))
W8A16 = LayerFormat("w8a16", INT8_WEIGHTS, Format("int16"))
W8 = LayerFormat("w8", INT8_WEIGHTS, None)
FLOAT = LayerFormat("float", None, None)
FP8 = LayerFormat("fp8", replace(E4M3, per_channel=True), E4M3, on_request=True)


def _in_blocks(name: str, input: Format | None) -> dict[int, LayerFormat]:
    names = {size: f"{name}:{size}" for size in BLOCK_SIZES} | {DEFAULT_BLOCK_SIZE: name}
    return {
        size: LayerFormat(names[size], Format("int4", block_size=size), input, on_request=True)
        for size in BLOCK_SIZES
    }


W4A8_BY_SIZE, W4_BY_SIZE = _in_blocks("w4a8", W8A8_DYNAMIC.input), _in_blocks("w4", None)
W4A8, W4 = W4A8_BY_SIZE[DEFAULT_BLOCK_SIZE], W4_BY_SIZE[DEFAULT_BLOCK_SIZE]
# The formats among which "auto" chooses, and then all that a user may name.
LAYER_FORMATS = {each.name: each for each in (W8A8, W8A8_DYNAMIC, W8A16, W8, FLOAT)}
NAMED_FORMATS = LAYER_FORMATS | {
    each.name: each for each in (*W4A8_BY_SIZE.values(), *W4_BY_SIZE.values(), FP8)
}


def usual_name(name: str) -> str:
    """The canonical name of a format, such as `w4` for `w4:32`. A bad block size is an error."""
    family, colon, size = str(name).partition(":")
    if not colon or family not in NAMED_FORMATS:
        return name
    by_size = {W4A8.name: W4A8_BY_SIZE, W4.name: W4_BY_SIZE}.get(family)
    if by_size is None:
        raise OptionError(f"format {name!r}: only {W4A8} and {W4} have a block size")
    if size not in (sizes := [str(each) for each in BLOCK_SIZES]):
        raise OptionError(f"format {name!r}: the block size must be one of {', '.join(sizes)}")
    return by_size[int(size)].name


def layer_format(name: str, also: Sequence[str] = ()) -> LayerFormat:
    """Look up a format by name. `also` has further choices to list in the error."""
    if not isinstance(name, str) or usual_name(name) not in NAMED_FORMATS:
        choices = [*also, *(each for each in NAMED_FORMATS if ":" not in each)]
        raise OptionError(f"unknown format {name!r}; choose from {', '.join(choices)}")
    return NAMED_FORMATS[usual_name(name)]
