"""What a page is made of. No string here is markup: each format escapes all of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tone = Literal["plain", "good", "bad", "doubtful", "muted"]


@dataclass(frozen=True)
class Cell:
    """A table's cell, or a headline figure. `detail` is shown small, below the text."""

    text: str
    detail: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Table:
    """Columns are flush right, but for those numbered in `left`, which also wrap."""

    titles: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    left: Collection[int]


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Notes:
    lines: Sequence[str]


@dataclass(frozen=True)
class Facts:
    pairs: Mapping[str, str]


@dataclass(frozen=True)
class Folded:
    """A table that is too long to show unasked."""

    summary: str
    table: Table


@dataclass(frozen=True)
class Key:
    """One item of a chart's legend. The browser sets it, since names can be of any length."""

    label: str
    colour: str
    symbol: str


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    draw: Callable[[Figure], None]
    inches: tuple[float, float]
    keys: Sequence[Key] = ()


@dataclass(frozen=True)
class Charts:
    """Charts side by side, `across` to a line where there is room."""

    charts: Sequence[Chart]
    across: int
    introduction: str = ""


Block = Table | Paragraph | Notes | Facts | Folded | Charts


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    kind: str
    title: str
    verdict: Cell
    sections: Sequence[Section]
    headlines: Sequence[Cell] = ()
