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


@dataclass(frozen=True)
class Span:
    text: str
    marked: bool = False


@dataclass(frozen=True)
class Bar:
    """A name, and its share from 0 to 1 if it has one."""

    label: str
    share: float | None
    marked: bool = False


@dataclass(frozen=True)
class Outline:
    """A labelled rectangle. Its corners are shares of the picture's width and height."""

    left: float
    top: float
    right: float
    bottom: float
    label: str
    marked: bool = False


@dataclass(frozen=True)
class Picture:
    """A JPEG and a PNG to lay over it, both in base64, so that a page needs no other file."""

    jpeg: str
    description: str
    overlay: str | None = None
    outlines: Sequence[Outline] = ()


@dataclass(frozen=True)
class Panel:
    title: str
    picture: Picture | None = None
    bars: Sequence[Bar] = ()
    lines: Sequence[Sequence[Span]] = ()


@dataclass(frozen=True)
class Card:
    """One thing seen in several ways, side by side."""

    title: str
    detail: str
    quotation: str
    panels: Sequence[Panel]
    picture: Picture | None = None
    keys: Sequence[Key] = ()


@dataclass(frozen=True)
class Cards:
    cards: Sequence[Card]


Block = Table | Paragraph | Notes | Facts | Folded | Charts | Cards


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
