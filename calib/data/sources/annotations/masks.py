"""Mask images, in which each pixel holds its class."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from calib.data import pixels
from calib.data.annotations import Annotations, Framing
from calib.data.sources.annotations.colours import COLOUR_LISTS, Colours, colours_near, voc_colours
from calib.data.sources.images.collection import DECODING_FAULTS, open_image, read_file
from calib.errors import DataError


def read_masks(masks: Mapping[Path, Path]) -> Annotations:
    """`masks` has each image's mask."""
    files = list(masks)
    colours = cache(colours_near)

    def read(row: int, framing: Framing) -> np.ndarray:
        path = masks[files[row]]
        try:
            values = _pixels(path)
            if values.ndim == 3:
                values = _classes(values, colours(path.parent))
        except DECODING_FAULTS as error:
            raise DataError(f"cannot read its mask {path}: {str(error).rstrip('.')}.") from None
        return framing.mask(values, f"its mask {path}")

    return Annotations(files, read)


def _pixels(path: Path) -> np.ndarray:
    """Grey levels or a palette's indices as `[height, width]`, or colours with a third axis."""
    image = open_image(read_file(path))
    if image.format == "JPEG":
        raise DataError("it is a JPEG, whose compression changes the classes. Save it as PNG")
    image = pixels.upright(image)
    if image.mode in ("LA", "PA"):
        image = image.getchannel(0)
    values = np.asarray(image.convert("RGB") if len(image.getbands()) > 1 else image)
    if (values != values.astype(np.int32)).any():
        raise DataError("its pixels are fractions, not classes")
    return values


def _classes(values: np.ndarray, listed: Colours | None) -> np.ndarray:
    if listed is None and (values == values[..., :1]).all():
        return values[..., 0]  # Grey levels, saved as RGB.
    codes, inverse = np.unique(values.astype(np.int32) @ [65536, 256, 1], return_inverse=True)
    used = [tuple(code.to_bytes(3, "big")) for code in codes.tolist()]
    colours = listed or voc_colours()
    if unknown := [colour for colour in used if colour not in colours]:
        where = "the list of colours" if listed else "Pascal VOC's palette"
        raise DataError(
            f"it is in colour, and {unknown[0]} is not in {where}, so its class is unknown. Save "
            f"the classes as grey levels, or put a {COLOUR_LISTS[0]} beside the masks that has a "
            "line such as 'road:128,64,128' for each class, in the model's order"
        )
    return np.array([colours[colour] for colour in used])[inverse].reshape(values.shape[:2])
