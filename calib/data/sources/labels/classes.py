"""A class list: the names of the classes in the model's order, or each with its index."""

import re
from collections import Counter
from collections.abc import Collection

from calib.data.sources.labels.columns import (
    NAME_THE_COLUMN,
    Columns,
    is_index_heading,
    is_label_heading,
    is_pandas_header,
)
from calib.data.sources.labels.finder import folded
from calib.data.sources.labels.table import (
    DELIMITED,
    SPACED,
    TWO_CELLS,
    WHOLE_LINES,
    ListFile,
    Row,
    Split,
    class_index,
)
from calib.errors import DataError

MAX_CHARACTERS = 2_000_000

_NUMBER_THEM = "If it is a title, start it with #. If not, number the classes, as in 'cat 0'."


class ClassList:
    """A list, read in the way that holds the most of the `names` that need an index."""

    def __init__(self, listed: ListFile, names: Collection[str]) -> None:
        if listed.size > MAX_CHARACTERS:
            raise DataError(
                f"{listed.path} is too long: the limit is {MAX_CHARACTERS:,} characters."
            )
        self._listed = listed
        # Letters of an alphabet may be classes that differ in nothing but their case.
        self._key = _loose if len(set(map(_loose, names))) == len(names) else str
        self._names = {self._key(name): name for name in names}
        splits: tuple[Split, ...] = (WHOLE_LINES, *DELIMITED, *TWO_CELLS, *SPACED)
        self._are_numbers = all(name.isdecimal() for name in names)
        if self._are_numbers:
            splits = (WHOLE_LINES,)  # Beside other cells, a number is an index and not a name.
        readings = []
        for split in splits:
            readings.append(self._reading(split))
            if readings[-1][0] == len(names):
                break
        _, self._rows, self._column = max(readings, key=lambda reading: reading[0])
        self._counts = Counter(self._name(row) for row in self._rows)

    @property
    def names_any(self) -> bool:
        return any(self._counts[name] for name in self._names.values())

    @property
    def is_likely(self) -> bool:
        """Whether it names most classes and none twice, as a list of samples would not."""
        counts = [self._counts[name] for name in self._names.values()]
        needed = len(counts) if self._are_numbers else len(counts) // 2 + 1
        return max(counts) == 1 and sum(counts) >= needed

    def indices(self) -> dict[str, int]:
        """The index of each name."""
        for name in sorted(self._names.values()):
            if self._counts[name] != 1:
                fault = "more than once" if self._counts[name] else "nowhere"
                raise DataError(f"{self._listed.path} has the class {name!r} {fault}.")
        first = next(i for i, row in enumerate(self._rows) if self._name(row))
        columns = Columns.of(self._listed, self._rows, self._start(first))
        if (numbered := self._column_of_indices(columns)) is None:
            self._refuse_possible_title(columns)
        indices = {}
        for position, row in enumerate(columns.entries):
            if found := self._name(row):
                index = position if numbered is None else class_index(row.cell(numbered))
                if index is None:
                    raise self._listed.error(row, "expected a class and its index")
                indices[found] = index
        return indices

    def _reading(self, split: Split) -> tuple[int, list[Row], int]:
        """How many names the best column has, the rows, and that column."""
        rows = self._listed.head(split, MAX_CHARACTERS)
        if len(rows) == 1:  # All names on one line.
            rows = [Row(rows[0].line, [cell]) for cell in rows[0].cells if cell]
        cells = {pair for row in rows for pair in enumerate(row.cells)}
        named = {(column, key) for column, cell in cells if (key := self._key(cell)) in self._names}
        found = Counter(column for column, _ in sorted(named))
        [(column, count)] = found.most_common(1) or [(0, 0)]
        return count, rows, column

    def _name(self, row: Row) -> str | None:
        if self._listed.is_comment(row) and row.cells[0] not in self._names.values():
            return None
        return self._names.get(self._key(row.cell(self._column)))

    def _start(self, first: int) -> int:
        """The first class, which is below any heading and may be one that no sample has."""
        headings = [i for i, row in enumerate(self._rows[:first]) if self._is_heading(row)]
        return headings[-1] + 1 if headings else 0

    def _is_heading(self, row: Row) -> bool:
        name = row.cell(self._column)
        if name.casefold() in ("name", "names", "0", "") or name.endswith(":"):
            return True
        # A class called "target" is likelier than a header of that word alone.
        is_word = is_label_heading(name) and "target" not in name.casefold()
        return is_word or self._listed.is_comment(row) or is_pandas_header(row)

    def _column_of_indices(self, columns: Columns) -> int | None:
        others = [column for column in columns.filled() if column != self._column]
        whole = [column for column in others if columns.mostly(class_index, column)]
        whole = [column for column in whole if columns.is_named_label(column)] or whole
        if len(whole) > 1:
            whole = [column for column in whole if not columns.is_index(column)] or whole
        if not whole:
            return None
        heading = columns.header.cell(whole[0]) if columns.header else ""
        is_known = is_label_heading(heading) or is_index_heading(heading)
        if len(whole) > 1 or not (is_known or columns.counts_rows(whole[0])):
            cause = f"column {whole[0] + 1} may or may not hold the index of the class"
            raise self._listed.error(columns.entries[0], cause, NAME_THE_COLUMN)
        return whole[0]

    def _refuse_possible_title(self, columns: Columns) -> None:
        """Taken for a class, a title would shift every other by one."""
        first, *rest = columns.entries
        if self._name(first) or "background" in first.cell(self._column).casefold():
            return
        is_set_apart = rest[0].line > first.line + 1
        if is_set_apart or all(map(self._name, rest)):
            cause = "this could be a title, or a class that no sample has"
            raise self._listed.error(first, cause, _NUMBER_THEM)


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", folded(name))
