"""Mask images, in which each pixel holds its class."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from calib.data import pixels
from calib.data.annotations import UNLABELLED, Annotations, Framing
from calib.data.sources.images.collection import DECODING_FAULTS, open_image, read_file
from calib.data.sources.labels.table import WHOLE_LINES, ListFile
from calib.errors import DataError

COLOUR_LISTS = ("labelmap.txt", "class_dict.csv")  # CVAT's name for it, and CamVid's.
_COLOUR = re.compile(r"(?<![\w.#])(\d{1,3})(?:\.0)?\W+(\d{1,3})(?:\.0)?\W+(\d{1,3})(?![\d.]*\W+\d)")
_VOID = re.compile(r"\W*(\d+\W+)?(void|ignored?)\b", re.IGNORECASE)
_VOC_CLASSES = 21
_VOC_VOID = (224, 224, 192)

Colours = Mapping[tuple[int, ...], int]


def read_masks(masks: Mapping[Path, Path]) -> Annotations:
    """`masks` has each image's mask."""
    files = list(masks)
    colours = cache(_colours_near)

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
    colours = listed or _voc_colours()
    if unknown := [colour for colour in used if colour not in colours]:
        where = "the list of colours" if listed else "Pascal VOC's palette"
        raise DataError(
            f"it is in colour, and {unknown[0]} is not in {where}, so its class is unknown. Save "
            f"the classes as grey levels, or put a {COLOUR_LISTS[0]} beside the masks that has a "
            "line such as 'road:128,64,128' for each class, in the model's order"
        )
    return np.array([colours[colour] for colour in used])[inverse].reshape(values.shape[:2])


def _colours_near(folder: Path) -> Colours | None:
    places = (place / name for place in (folder, *folder.parents[:2]) for name in COLOUR_LISTS)
    if (path := next(filter(Path.is_file, places), None)) is None:
        return None
    listed = ListFile(path)
    colours: dict[tuple[int, ...], int] = {}
    for row in listed.rows(WHOLE_LINES):
        line = listed.text(row)
        found = None if listed.is_comment(row) else _COLOUR.search(line)
        if found is None:
            if colours and not listed.is_comment(row):
                raise listed.error(row, "expected a class and its red, green and blue")
            continue
        if (colour := tuple(map(int, found.groups()))) in colours:
            raise listed.error(row, "an earlier class has the same colour")
        index = sum(index != UNLABELLED for index in colours.values())
        colours[colour] = UNLABELLED if _VOID.match(line) else index
    return colours or None


def _voc_colours() -> Colours:
    """Pascal VOC deals the bits of a class's number out to red, green and blue, from the top."""

    def level(index: int, channel: int) -> int:
        return sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3))

    classes = {tuple(level(i, channel) for channel in range(3)): i for i in range(_VOC_CLASSES)}
    return classes | {_VOC_VOID: UNLABELLED}
