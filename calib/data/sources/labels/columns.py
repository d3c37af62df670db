"""Tell the column of labels from an index, notes and other columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from calib.data.sources.labels.table import ListFile, Row, class_index, number

_LABEL_HEADING = re.compile(
    r"(true|groundtruth|gt|image)?(labels?|class(es)?|targets?|categor(y|ies))"
    r"(ids?|index|idx|no|num|number|names?)?"
)
_INDEX_HEADING = re.compile(r"|unnamed|index|idx|id|no|nr|row")
NAME_THE_COLUMN = "Put a header above the rows, and call the column of classes 'label'."


def is_label_heading(cell: str) -> bool:
    return _LABEL_HEADING.fullmatch(_letters(cell)) is not None and not re.search(r"\d", cell)


def is_index_heading(cell: str) -> bool:
    return number(cell) is None and _INDEX_HEADING.fullmatch(_letters(cell)) is not None


def is_pandas_header(row: Row) -> bool:
    """pandas numbers the columns that have no names, and leaves the index's heading empty."""
    return row.cells[0] == "" and row.cells[1:] == [str(i) for i in range(len(row.cells) - 1)]


@dataclass(frozen=True)
class Columns:
    """The first entries of a list, and the header above them if there is one."""

    listed: ListFile
    header: Row | None
    entries: Sequence[Row]

    @staticmethod
    def of(listed: ListFile, rows: Sequence[Row], start: int) -> "Columns":
        """`start` is the first row that reads well. A faulty one above it is not a heading."""
        above = rows[start - 1] if start else None
        if named := [i for i in range(start) if _names_the_labels(rows[i])]:
            above = rows[named[-1]]
            below = range(named[-1] + 1, start)
            start = next((i for i in below if _has_numbers(listed, rows[i])), start)
        entries = [rows[start], *(row for row in rows[start + 1 :] if not listed.is_comment(row))]
        headless = Columns(listed, None, entries)
        if above is None or len(above.cells) < 2:
            return headless
        if {len(row.cells) - 1 for row in entries} == {len(above.cells)} and headless.is_index(0):
            above = Row(above.line, ["", *above.cells])  # R writes no heading for its index.
        return Columns(listed, above, entries)

    def filled(self) -> list[int]:
        used = {column for row in self.entries for column, cell in enumerate(row.cells) if cell}
        return sorted(used)

    def values(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.entries]

    def mostly(self, read: Callable[[str], object], column: int) -> bool:
        """Whether `read` makes something of half the cells, so one fault decides nothing."""
        return 2 * sum(read(cell) is not None for cell in self.values(column)) >= len(self.entries)

    def counts_rows(self, column: int) -> bool:
        values = [class_index(cell) for cell in self.values(column)]
        return any(values == list(range(first, first + len(values))) for first in (0, 1))

    def is_named_label(self, column: int) -> bool:
        return self.header is not None and is_label_heading(self.header.cell(column))

    def is_index(self, column: int) -> bool:
        """Whether the column numbers the rows, as pandas and spreadsheets add one."""
        if self.header is None:
            return column == 0 and self.counts_rows(column)
        if column >= len(self.header.cells) or not is_index_heading(self.header.cells[column]):
            return False
        return not self.header.cells[column] or len(set(self.values(column))) == len(self.entries)

    def labels(self, names: int | None) -> int | None:
        """The column of labels, given that of file names. It holds numbers unless none does."""
        others = [column for column in self.filled() if column != names]
        candidates = [column for column in others if self.is_named_label(column)]
        if not candidates:
            candidates = [column for column in others if not self._is_spare(column, len(others))]
        numeric = [column for column in candidates if self.mostly(class_index, column)]
        numeric = numeric or [column for column in candidates if self.mostly(number, column)]
        if len(numeric) > 1:
            cause = f"the class could be in column {numeric[0] + 1} or column {numeric[1] + 1}"
            raise self.listed.error(self.entries[0], cause, NAME_THE_COLUMN)
        if numeric and names is not None and not self.is_named_label(numeric[0]):
            self._check_between(names, numeric[0], candidates)
        return next(iter(numeric or candidates), None)

    def _is_spare(self, column: int, choices: int) -> bool:
        """A lone column that rises by one may well hold classes, unless its heading says not."""
        if choices > 1:
            return self.is_index(column)
        return self.header is not None and self.is_index(column) and self.counts_rows(column)

    def _check_between(self, names: int, labels: int, candidates: list[int]) -> None:
        """In `a.jpg,cat,640` the number is the class only if it goes with the word."""
        for column in candidates:
            if min(names, labels) < column < max(names, labels):
                pairs = set(zip(self.values(column), self.values(labels), strict=True))
                if not len(pairs) == len(set(self.values(column))) == len(set(self.values(labels))):
                    cause = f"the class could be in column {column + 1} or column {labels + 1}"
                    raise self.listed.error(self.entries[0], cause, NAME_THE_COLUMN)


class Numbers:
    """Reads the labels of one list, in which `1.000` may be one or a thousand."""

    def __init__(self, listed: ListFile, column: int) -> None:
        self._listed, self._column = listed, column
        self._saw_bare = False
        self._doubtful: Row | None = None

    def cell(self, row: Row) -> str:
        cell = row.cell(self._column)
        if cell.isdecimal():
            self._saw_bare = True
        elif re.fullmatch(r"[1-9]\d{0,2}\.000", cell):
            self._doubtful = row
        if self._saw_bare and self._doubtful:
            cause = "its mark could be for decimals or for thousands"
            raise self._listed.error(self._doubtful, cause, "Write the class without it.")
        return cell


def _names_the_labels(row: Row) -> bool:
    return len(row.cells) > 1 and any(map(is_label_heading, row.cells))


def _has_numbers(listed: ListFile, row: Row) -> bool:
    return not listed.is_comment(row) and any(number(cell) is not None for cell in row.cells)


def _letters(cell: str) -> str:
    return "".join(filter(str.isalpha, cell.casefold()))
