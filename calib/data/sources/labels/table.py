"""A list file, and the ways in which its lines may divide into cells.

Lists come with any separator, and often with unquoted names that hold the same one. So a reader
tries each way on the first rows, and keeps the one whose cells make sense to it.
"""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from calib.data.sources.listing import SAMPLE_SUFFIXES
from calib.errors import DataError
from calib.files import read_text

MAX_MIB = 256
MAX_LINES = 5_000_000
MAX_LINE_LENGTH = 100_000
HEAD_ROWS = 200
_USUAL_CELLS = 50

_NUMBER = r"[-+]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,3})?"
_GAP = r"\s,;|:"
_SUFFIX = "(?:{})".format("|".join(map(re.escape, SAMPLE_SUFFIXES)))
_SAMPLE_NAME = re.compile(rf"[^\s*]{_SUFFIX}\b", re.IGNORECASE)
_WORD = re.compile(r'"[^"]*"|\S+')
# Pasted text and joined files leave these behind, and no editor shows them.
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u202a\u202c]")


class Row(NamedTuple):
    """The cells of a line, without quotes, padding or empty cells at the end."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


Split = Callable[[list[str]], Iterator[Row]]


class ListFile:
    """The lines of a label list or a class list."""

    def __init__(self, path: Path) -> None:
        text = read_text(path, "label list", MAX_MIB, DataError)
        text = _INVISIBLE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
        if text.count("\n") > MAX_LINES:
            raise DataError(f"{path} is too long for a list: the limit is {MAX_LINES:,} lines.")
        self.path, self.size = path, len(text)
        self._lines = text.split("\n")
        if max(map(len, self._lines)) > MAX_LINE_LENGTH:
            raise DataError(f"{path} has a line over the limit of {MAX_LINE_LENGTH:,} characters.")

    def rows(self, split: Split) -> Iterator[Row]:
        """The rows that are not empty."""
        line = 0
        try:
            for row in split(self._lines):
                line = row.line
                if row.cells:
                    yield row
        except csv.Error as error:
            raise self.error(Row(line + 1, []), f"a quote is out of place ({error})") from error

    def head(self, split: Split, count: int = HEAD_ROWS) -> list[Row]:
        """The first rows, as far as they divide in this way. Of very wide ones there are fewer."""
        rows: list[Row] = []
        room = count * _USUAL_CELLS
        with suppress(DataError):
            for row in islice(self.rows(split), count):
                rows.append(row)
                if (room := room - len(row.cells)) < 0 and len(rows) > 2:
                    break
        return rows

    def text(self, row: Row) -> str:
        return self._lines[row.line - 1].strip()

    def is_comment(self, row: Row) -> bool:
        return row.cells[0].startswith("#")

    def error(self, row: Row, cause: str, remedy: str = "") -> DataError:
        where = f"{self.path}, line {row.line}"
        return DataError(
            f"{where}: {cause}. The line is {self.text(row)[:200]!r}. {remedy}".strip()
        )


def number(cell: str) -> float | None:
    return float(cell) if re.fullmatch(_NUMBER, cell) else None


def class_index(cell: str) -> int | None:
    """NumPy and spreadsheets write whole numbers as floats."""
    value = number(cell)
    return int(value) if value is not None and value.is_integer() and 0 <= value < 2**53 else None


def names_a_sample(text: str) -> bool:
    return _SAMPLE_NAME.search(text) is not None


def _row(line: int, raw: list[str]) -> Row:
    cells = [_plain(cell.strip()) for cell in raw]
    while cells and not cells[-1]:
        cells.pop()
    return Row(line, cells)


def _with_decimal_point(cell: str) -> str:
    pointed = cell.replace(",", ".")
    return pointed if pointed != cell and number(pointed.strip()) is not None else cell


def _plain(cell: str) -> str:
    """Without quotes, or the marks that keep a spreadsheet from taking text for a number."""
    if cell.startswith('="'):
        cell = cell[1:]
    if len(cell) > 1 and cell[0] + cell[-1] in ('""', "''", "\u201c\u201d"):
        return cell[1:-1].replace(cell[0] * 2, cell[0]).strip()
    return cell[1:] if cell.startswith("'") and number(cell[1:]) is not None else cell


def _delimited(delimiter: str, lines: list[str]) -> Iterator[Row]:
    ended = (line + "\n" for line in lines)
    reader, line = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    for cells in reader:
        if delimiter != "," and len(cells) > 1:  # Alone on its line, 7,0 is two cells.
            cells = list(map(_with_decimal_point, cells))
        yield _row(line, cells)
        line = reader.line_num + 1  # A quoted note may span lines.


def _by_line(divide: Callable[[str], list[str]], lines: list[str]) -> Iterator[Row]:
    for line, text in enumerate(lines, start=1):
        yield _row(line, divide(text) if text.strip(" \t,;|") else [])


def _in_two(pattern: re.Pattern[str], text: str) -> list[str]:
    """A number and the rest, which may hold any separator. A header divides at all of them."""
    if found := pattern.fullmatch(text.strip(" \t,;|\u00a0")):
        return list(found.groups())
    return re.split(r"[\t,;|]", text) if re.search(r"[\t,;|]", text) else text.split()


def _name_and_words(text: str) -> list[str]:
    found = re.match(rf"(.*?{_SUFFIX})\s", text, re.IGNORECASE)
    return [found[1], *_WORD.findall(text[found.end() :])] if found else _WORD.findall(text)


def _two_cells(pattern: str) -> Split:
    return partial(_by_line, partial(_in_two, re.compile(pattern)))


WHOLE_LINES: Split = partial(_by_line, lambda text: [text])
DELIMITED: tuple[Split, ...] = tuple(partial(_delimited, delimiter) for delimiter in "\t;,|")
TWO_CELLS = (
    _two_cells(rf"""(.*[^{_GAP}])[{_GAP}]+(["']?{_NUMBER}["']?)"""),
    _two_cells(rf"""(["']?{_NUMBER}["']?)[{_GAP}]+([^{_GAP}].*)"""),
)
SPACED: tuple[Split, ...] = (partial(_by_line, _name_and_words), partial(_by_line, _WORD.findall))
