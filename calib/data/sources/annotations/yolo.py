"""YOLO's labels: a text file for each image, with a line for each object."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from calib.data.annotations import Annotations, Framing
from calib.data.boxes import Objects, from_centres
from calib.data.sources.labels.columns import is_label_heading
from calib.data.sources.labels.table import DELIMITED, SPACED, ListFile, Row, class_index, number
from calib.errors import DataError

_EXPECTED = "expected a class, and then a box's centre x, centre y, width and height"
_SLACK = 0.1  # Tools let a box reach a little beyond the image.


def read_yolo(files: list[Path], texts: Mapping[Path, Path]) -> Annotations:
    """`texts` has each image's file. An image without one has no objects."""

    def read(row: int, framing: Framing) -> Objects:
        text = texts.get(files[row])
        nothing = Objects(np.zeros((0, 4)), np.zeros(0, np.int64))
        return framing.objects(nothing if text is None else _objects(text), None, text)

    return Annotations(files, read)


def has_boxes(path: Path) -> bool:
    """Whether the file is YOLO's, and not a caption or a note. Some line must be a box."""
    try:
        rows = _rows(ListFile(path))
    except DataError:
        return False
    return any(len(row.cells) >= 5 and None not in map(number, row.cells) for row in rows)


def _objects(path: Path) -> Objects:
    listed = ListFile(path)
    classes, boxes = [], []
    for row in _rows(listed):
        values = [value for cell in row.cells[1:] if (value := number(cell)) is not None]
        index = class_index(row.cells[0])
        if index is None or len(values) < max(len(row.cells) - 1, 4):
            raise listed.error(row, _EXPECTED)
        if min(values[:4]) < -_SLACK or max(values[:4]) > 1 + _SLACK:
            raise listed.error(row, "the box is not in shares of the image's size, from 0 to 1")
        classes.append(index)
        boxes.append(_box(np.array(values)))
    return Objects(np.array(boxes).reshape(-1, 4), np.array(classes, np.int64))


def _box(values: np.ndarray) -> np.ndarray:
    """Three or more points are an outline. After a box, a score or key points may follow."""
    if len(values) >= 6 and len(values) % 2 == 0 and values.max() <= 1 + _SLACK:
        points = values.reshape(-1, 2)
        return np.concatenate([points.min(axis=0), points.max(axis=0)])
    return from_centres(values[:4])


def _rows(listed: ListFile) -> list[Row]:
    """The lines of objects. Spaces part the numbers, unless a spreadsheet has saved the file."""
    rows = [
        Row(row.line, [cell.replace(",", ".") for cell in row.cells])
        for row in listed.rows(SPACED[-1])
    ]
    if _numbers(rows) < max(sum(len(row.cells) for row in rows), 5 * len(rows)):
        for split in DELIMITED:
            with suppress(DataError):
                rows = max(rows, list(listed.rows(split)), key=_numbers)
    rows = [row for row in rows if not listed.is_comment(row)]
    has_header = rows and is_label_heading(rows[0].cells[0]) and not _numbers(rows[:1])
    return rows[1:] if has_header else rows


def _numbers(rows: list[Row]) -> int:
    return sum(number(cell) is not None for row in rows for cell in row.cells)
