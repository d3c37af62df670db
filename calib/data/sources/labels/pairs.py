"""A label list: a file and its class on each line, perhaps among other columns."""

import re
from collections.abc import Iterator
from pathlib import Path

from calib.data.sources.labels.classes import ClassList
from calib.data.sources.labels.columns import (
    NAME_THE_COLUMN,
    Columns,
    Numbers,
    is_label_heading,
    is_pandas_header,
)
from calib.data.sources.labels.finder import Finder
from calib.data.sources.labels.table import (
    DELIMITED,
    SPACED,
    TWO_CELLS,
    ListFile,
    Row,
    Split,
    class_index,
    names_a_sample,
    number,
)

_EXPECTED = "expected a file and a class index"
_CLASS_LIST = "classes.txt"


class LabelList:
    """A list, read in the way that names the most files of a folder."""

    def __init__(self, listed: ListFile, finder: Finder) -> None:
        self._listed, self._finder = listed, finder
        self._split = max((*TWO_CELLS, *DELIMITED, *SPACED), key=self._fit)
        self._head = listed.head(self._split)
        with_suffix = [row for row in self._head if names_a_sample(listed.text(row))]
        self._has_suffixes = 2 * len(with_suffix) >= len(self._head)

    def read(self) -> dict[Path, float] | None:
        """Each listed file and its class, in the list's order. `None` if it names no files."""
        start = next((i for i, row in enumerate(self._head) if self._naming_columns(row)), None)
        if start is None:
            self._explain_missing_files()
            return None
        columns = Columns.of(self._listed, self._head, start)
        names = self._column_of_names(columns)
        while start and self._is_faulty_entry(self._head[start - 1], names):
            start -= 1  # It must be reported, not lost as a heading.
        columns = Columns.of(self._listed, self._head, start)
        if (labels := columns.labels(names)) is None:
            raise self._listed.error(columns.entries[0], _EXPECTED)

        numbers = Numbers(self._listed, labels)
        classes = None if columns.mostly(number, labels) else self._named_classes(columns, labels)
        read = number if _are_amounts(columns.values(labels)) else class_index
        found: dict[Path, float] = {}
        for row in self._entries(columns):
            file, cell = self._file(row, names), numbers.cell(row)
            label = read(cell) if classes is None else classes.get(cell)
            if label is None:
                raise self._listed.error(row, f"{_EXPECTED}, but the class is {cell!r}")
            if found.setdefault(file, label) != label:
                cause = f"{file.name} has class {label} here, but class {found[file]} earlier"
                raise self._listed.error(row, cause)
        return found

    def _fit(self, split: Split) -> tuple[int, int, int, bool]:
        """Better is more files, by longer names (`b 2.png`, not `2.png`), beside numbers.

        Two cells come first among equals, since a later name may hold the separator unquoted.
        """
        head = self._listed.head(split)
        lengths: dict[Path, int] = {}
        numbered = set()
        for row in head:
            is_divided = len(row.cells) == 2 if split in TWO_CELLS else len(row.cells) > 1
            found = [
                (cell, files[0]) for cell in row.cells if (files := self._finder.matches(cell))
            ]
            if found and is_divided and not self._is_comment(row):
                name, file = max(found, key=lambda each: _name_length(each[0]))
                lengths[file] = _name_length(name)
                if any(number(cell) is not None for cell in row.cells):
                    numbered.add(file)
        is_table = split in DELIMITED and any(len(row.cells) > 2 for row in head)
        return len(lengths), sum(lengths.values()), len(numbered), is_table

    def _naming_columns(self, row: Row) -> list[int]:
        """The columns in which this row names a file, unless it is a heading."""
        if len(row.cells) < 2 or self._is_comment(row) or _is_header(row):
            return []
        cells = list(enumerate(row.cells))
        if self._has_suffixes:
            with_suffix = [(column, cell) for column, cell in cells if names_a_sample(cell)]
            cells = with_suffix or [(i, cell) for i, cell in cells if number(cell) is None]
        return [column for column, cell in cells if self._finder.matches(cell)]

    def _column_of_names(self, columns: Columns) -> int:
        """Where files are called 0.png, 1.png and so on, an index or a class may name one too."""
        naming = sorted({column for row in columns.entries for column in self._naming_columns(row)})
        if not self._has_suffixes:
            others = [column for column in columns.filled() if not columns.is_named_label(column)]
            naming = [column for column in naming if column in others] or others[-1:] or naming
        if columns.header and not columns.header.cells[0] and len(columns.filled()) > 2:
            naming = [column for column in naming if column] or naming  # pandas' own index.
        files = {
            column: [tuple(self._finder.matches(cell)) for cell in columns.values(column)]
            for column in naming
        }
        distinct = {column: len(set(filter(None, files[column]))) for column in naming}
        best, *rivals = (column for column in naming if distinct[column] == max(distinct.values()))
        if rival := next((column for column in rivals if files[column] != files[best]), None):
            cause = f"the file could be in column {best + 1} or column {rival + 1}"
            remedy = f"Give the names with their suffixes. {NAME_THE_COLUMN}"
            raise self._listed.error(columns.entries[0], cause, remedy)
        return best

    def _is_faulty_entry(self, row: Row, names: int) -> bool:
        if self._is_comment(row) or _is_header(row) or row.cells == ["0", "1"]:
            return False
        if self._has_suffixes:
            return names_a_sample(self._listed.text(row))
        others = [cell for column, cell in enumerate(row.cells) if column != names]
        return bool(row.cell(names)) and any(number(cell) is not None for cell in others)

    def _entries(self, columns: Columns) -> Iterator[Row]:
        """All rows from the first entry on. Lists that were joined repeat their header."""
        header = columns.header and columns.header.cells
        for row in self._listed.rows(self._split):
            is_heading = row.line < columns.entries[0].line or row.cells == header
            if not (is_heading or self._is_comment(row)):
                yield row

    def _file(self, row: Row, names: int) -> Path:
        files = self._finder.matches(name := row.cell(names))
        if len(row.cells) < 2 or not name:
            raise self._listed.error(row, _EXPECTED)
        if not files:
            raise self._listed.error(row, f"there is no file {self._finder.folder / name}")
        if len(files) > 1:
            cause = f"{name!r} could mean {files[0]} or {files[1]}"
            raise self._listed.error(row, cause, "Give the file's exact path.")
        return files[0]

    def _named_classes(self, columns: Columns, labels: int) -> dict[str, int]:
        """Names say nothing of the model's order of classes, so a class list has to."""
        places = (self._listed.path.parent / _CLASS_LIST, self._finder.folder / _CLASS_LIST)
        if (path := next(filter(Path.is_file, places), None)) is None:
            first = columns.entries[0]
            raise self._listed.error(
                first,
                f"{_EXPECTED}, but the class is {first.cell(labels)!r}",
                f"If that is its name, list the names in the model's order in {places[0]}. "
                f"If not: {NAME_THE_COLUMN.lower()}",
            )
        names = {row.cell(labels) for row in self._entries(columns)}
        return ClassList(ListFile(path), names - {""}).indices()

    def _explain_missing_files(self) -> None:
        for row in self._head:
            if names_a_sample(self._listed.text(row)) and not self._is_comment(row):
                names = next((i for i, cell in enumerate(row.cells) if names_a_sample(cell)), 0)
                self._file(row, names)

    def _is_comment(self, row: Row) -> bool:
        return self._listed.is_comment(row) and not self._finder.exactly(row.cells[0])


def _are_amounts(cells: list[str]) -> bool:
    """Many fractions are targets for regression. One among whole numbers is a mistake."""
    fractions = sum(not (number(cell) or 0.0).is_integer() for cell in cells)
    return fractions >= max(2, len(cells) / 4)


def _name_length(path: str) -> int:
    return len(re.split(r"[/\\]", path)[-1])


def _is_header(row: Row) -> bool:
    """A header may happen to name a file, such as image.png."""
    if is_pandas_header(row):
        return True
    has_values = any(number(cell) is not None or names_a_sample(cell) for cell in row.cells)
    return not has_values and any(map(is_label_heading, row.cells))
