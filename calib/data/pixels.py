"""Bring any of Pillow's kinds of image to upright 8-bit pixels."""

import math
from typing import TYPE_CHECKING

import numpy as np

from calib.data.geometry import Plan, Size
from calib.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000

_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def check_size(size: Size, subject: str = "it has") -> None:
    if math.prod(size) > MAX_PIXELS:
        raise DataError(f"{subject} {size[1]} x {size[0]} pixels; the limit is {MAX_PIXELS:,}.")


def turn(image: "Image") -> str | None:
    """What the EXIF orientation asks for, if anything."""
    return _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))


def upright(image: "Image") -> "Image":
    # ImageOps.exif_transpose also rewrites the other tags, and fails on cameras' faulty ones.
    from PIL.Image import Transpose

    image.load()  # Pillow turns a TIFF itself as it loads, and then drops the tag.
    name = turn(image)
    return image if name is None else image.transpose(Transpose[name])


def eight_bit(image: "Image", grey: bool) -> "Image":
    """Greyscale or RGB. Transparency is dropped, as in torchvision."""
    if image.mode.startswith(("I", "F")):
        image = _scaled(image)
    elif image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns if a palette's alpha is dropped at once.
    mode = "L" if grey else "RGB"
    return image if image.mode == mode else image.convert(mode)


def resized(image: "Image", plan: Plan, interpolation: str) -> np.ndarray:
    """The plan's region at the plan's size, as `[height, width, channels]`."""
    from PIL.Image import Resampling

    if box := plan.region:
        image = image.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    if (image.height, image.width) != plan.size:
        image = image.resize((plan.size[1], plan.size[0]), Resampling[interpolation.upper()])
    return np.atleast_3d(np.asarray(image))


def _scaled(image: "Image") -> "Image":
    """Pillow's own conversion would clip 16-bit pixels at 255."""
    from PIL.Image import fromarray

    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise DataError(
            "its pixels are floats, negative or wider than 16 bits, so white is unknown. "
            "Save it with 8 or 16 bits, or as a .npy file."
        )
    return fromarray((values / 257 + 0.5).astype(np.uint8))
