"""Labels that go to the samples by their order alone: a `.npy` file, or a column of numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib.data.sources.labels.columns import Columns, Numbers, is_pandas_header
from calib.data.sources.labels.table import DELIMITED, SPACED, ListFile, Row, Split, number
from calib.data.sources.numpy_files import open_npy
from calib.data.transcripts import read_sentences
from calib.errors import DataError

LIST_SUFFIXES = (".txt", ".csv", ".tsv")


def annotates(path: Path) -> bool:
    """Whether the path is that of boxes or masks: a COCO file, or a folder."""
    return path.suffix.lower() == ".json" or path.is_dir()


def read_labels(path: Path, count: int | None) -> np.ndarray:
    """A label for each of `count` samples, if their number is known."""
    if annotates(path):
        raise DataError(
            f"{path} can label only a folder of images, whose boxes and masks follow the "
            "preprocessing. Give it as `labels` together with that folder."
        )
    if path.suffix.lower() == ".npy":
        stored = open_npy(path)
        _check_count(path, stored.shape[0] if stored.shape else 1, count)
        return np.atleast_1d(stored[...])
    if sentences := read_sentences(path):  # Transcripts.
        _check_count(path, len(sentences), count)
        return np.array(sentences)
    if (labels := read_column(ListFile(path), count)) is None:
        raise DataError(f"{path} holds no labels. It needs a number for each sample, one a line.")
    return labels


def read_column(listed: ListFile, count: int | None, *, alone: bool = False) -> np.ndarray | None:
    """A list's column of numbers, if it has one, and if `alone` no other but an index."""
    split = max((*DELIMITED, SPACED[-1]), key=lambda split: _most_numbers(listed, split))
    if not _most_numbers(listed, split):
        return None
    head, rows = listed.head(split), listed.rows(split)
    only, *more = (row for row in head if not listed.is_comment(row))
    if not more and count != 1:  # All labels on one line.
        head = [Row(only.line, [cell]) for cell in only.cells]
        rows = iter(head)
    columns = _below_headings(listed, head)
    if columns is None or (column := columns.labels(None)) is None:
        return None
    width = len(columns.header.cells) if columns.header else 0
    others = sorted({*columns.filled(), *range(width)} - {column})
    if not columns.mostly(number, column) or (alone and not all(map(columns.counts_rows, others))):
        return None
    headings = [row.cell(column) for row in head if row.line < columns.entries[0].line]
    if headings[-1:] in (["id"], ["index"]) and columns.counts_rows(column):
        return None  # Only the index is left.

    first = columns.entries[0].line
    entries = [row for row in rows if row.line >= first and not listed.is_comment(row)]
    for other in filter(columns.is_index, others):
        _refuse_shuffled(listed, entries, other)
    labels = _numbers(listed, entries, column)
    if len(labels) - 1 == count and entries[0].cells == ["0"]:
        cause = f"this could be pandas' header, or one of {len(labels)} labels for {count} samples"
        raise listed.error(entries[0], cause, "If it is a header, delete it or call it 'label'.")
    _check_count(listed.path, len(labels), count)
    return labels


def check_file_order(labels: np.ndarray, files: Sequence[Path], origin: object) -> None:
    """Refuse labels that would go to other files if 2 came before 10."""
    if len(labels) != len(files) or list(files) != sorted(files):
        return
    numeric = sorted(range(len(files)), key=lambda row: _numeric_key(files[row]))
    if labels[numeric].tobytes() != labels.tobytes():
        place, row = next(pair for pair in enumerate(numeric) if pair[0] != pair[1])
        raise DataError(
            f"The order of {origin} is ambiguous: {files[place]} comes before {files[row]} by "
            "name, but after it in numeric order. Give a label list with a file and its class on "
            "each line, or pad the numbers in the names with zeros."
        )


def _numeric_key(path: Path) -> list[str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def _most_numbers(listed: ListFile, split: Split) -> int:
    """How many numbers the best column has. Of a single line, every cell counts."""
    rows = [row for row in listed.head(split) if not listed.is_comment(row)]
    found = Counter(
        column if len(rows) > 1 else 0
        for row in rows
        for column, cell in enumerate(row.cells)
        if number(cell) is not None
    )
    return max(found.values(), default=0)


def _below_headings(listed: ListFile, head: list[Row]) -> Columns | None:
    body = [row for row in head if not listed.is_comment(row)]
    every = Columns(listed, None, body[len(body) // 2 :])
    numeric = [column for column in every.filled() if every.mostly(number, column)]
    for start, row in enumerate(head):
        is_heading = listed.is_comment(row) or is_pandas_header(row)
        if numeric and not is_heading and all(number(row.cell(c)) is not None for c in numeric):
            return Columns.of(listed, head, start)
    return None


def _refuse_shuffled(listed: ListFile, entries: list[Row], column: int) -> None:
    index = [number(row.cell(column)) or 0 for row in entries]
    lowest = int(min(index))
    if lowest in (0, 1) and index != sorted(index) == list(range(lowest, lowest + len(index))):
        cause = f"the labels could be in the order of the lines, or in that of column {column + 1}"
        raise listed.error(entries[0], cause, "Sort by that column, or delete it.")


def _numbers(listed: ListFile, entries: list[Row], column: int) -> np.ndarray:
    """Whole numbers are classes. Others are targets for regression."""
    cells, values = Numbers(listed, column), []
    for row in entries:
        if (value := number(cells.cell(row))) is None:
            raise listed.error(row, "expected a number as the label")
        values.append(value)
    are_whole = all(value.is_integer() and abs(value) < 2**53 for value in values)
    return np.array(values, np.int64 if are_whole else np.float64)


def _check_count(path: Path, labels: int, samples: int | None) -> None:
    if samples not in (None, labels):
        raise DataError(f"There are {labels} labels in {path} for {samples} samples.")
