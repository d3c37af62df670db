"""Which class each colour of a mask stands for."""

import re
from collections.abc import Mapping
from pathlib import Path

from calib.data.annotations import UNLABELLED
from calib.data.sources.labels.table import WHOLE_LINES, ListFile, class_index, number

COLOUR_LISTS = ("labelmap.txt", "class_dict.csv")  # CVAT's name for it, and CamVid's.
_VOID = {"void", "ignore", "ignored"}
_CHANNELS = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_VOC_CLASSES = 21
_VOC_VOID = (224, 224, 192)

Colours = Mapping[tuple[int, ...], int]


def colours_near(folder: Path) -> Colours | None:
    """From a list in or above the masks' folder, whose lines are the classes in order."""
    places = (place / name for place in (folder, *folder.parents[:2]) for name in COLOUR_LISTS)
    if (path := next(filter(Path.is_file, places), None)) is None:
        return None
    listed, order = ListFile(path), [0, 1, 2]
    colours: dict[tuple[int, ...], int] = {}
    for row in listed.rows(WHOLE_LINES):
        words = re.findall(r"""[^\s,;:|"'()\[\]]+""", listed.text(row).casefold())
        levels = [class_index(word) for word in words if number(word) is not None][-3:]
        if listed.is_comment(row):
            continue
        if not colours and len(levels) < 2:  # A title, or a header.
            channels = [_CHANNELS[word] for word in words if word in _CHANNELS]
            order = [channels.index(i) for i in range(3)] if len(set(channels)) == 3 else order
            continue
        valid = [level for level in levels if level is not None and level < 256]
        if len(valid) < 3:
            raise listed.error(row, "expected a class and its red, green and blue, from 0 to 255")
        if (colour := tuple(valid[i] for i in order)) in colours:
            raise listed.error(row, "an earlier class has the same colour")
        index = sum(index != UNLABELLED for index in colours.values())
        colours[colour] = index if _VOID.isdisjoint(words) else UNLABELLED
    return colours or None


def voc_colours() -> Colours:
    """Pascal VOC deals the bits of a class's number out to red, green and blue, from the top."""

    def level(index: int, channel: int) -> int:
        return sum(((index >> (3 * bit + channel)) & 1) << (7 - bit) for bit in range(3))

    classes = {tuple(level(i, channel) for channel in range(3)): i for i in range(_VOC_CLASSES)}
    return classes | {_VOC_VOID: UNLABELLED}
