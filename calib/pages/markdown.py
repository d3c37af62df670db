"""A page as GitHub-flavoured Markdown, without its charts and pictures."""

import re
from collections.abc import Iterable, Iterator

from calib.pages.blocks import (
    Block,
    Card,
    Cards,
    Cell,
    Facts,
    Folded,
    Notes,
    Page,
    Panel,
    Paragraph,
    Table,
)
from calib.text import printable

# What starts markup anywhere, and what makes an emoji or a link of bare text.
_INLINE = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_LIST_OR_RULE = re.compile(r"^(\d*)((?<!\d)[-+=]|(?<=\d)[.)](?= |$))")


def document(page: Page) -> str:
    parts = [f"## {_text(page.kind)}: {_text(page.title)}", f"**{_text(page.verdict.text)}**"]
    parts.append(_line(page.verdict.detail))
    for section in page.sections:
        if blocks := [text for block in section.blocks if (text := "\n".join(_lines(block)))]:
            parts += [f"### {_text(section.title)}", *blocks]
    return "\n\n".join(filter(None, parts)) + "\n"


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Paragraph(text):
            yield _line(text)
        case Notes(lines):
            yield from (f"- {_line(line)}" for line in lines)
        case Facts(pairs):
            yield from (f"- **{_text(name)}**: {_text(value)}" for name, value in pairs.items())
        case Table(titles, rows, left):
            yield _row(map(_text, titles))
            yield _row(":--" if column in left else "--:" for column in range(len(titles)))
            yield from (_row(map(_cell, row)) for row in rows)
        case Folded(summary, table):
            yield from ("<details><summary>", "", _line(summary), "", "</summary>", "")
            yield from (*_lines(table), "", "</details>")
        case Cards(cards):
            yield "\n\n".join("\n".join(_card(card)) for card in cards)


def _card(card: Card) -> Iterator[str]:
    yield f"**{_text(card.title)}** {_text(card.detail)}".rstrip()
    if card.quotation:
        yield from ("", f"> {_line(card.quotation)}")
    if told := [(panel.title, text) for panel in card.panels if (text := _panel(panel))]:
        yield from ("", *(f"- {_text(title)}: {text}" for title, text in told))


def _panel(panel: Panel) -> str:
    outlines = panel.picture.outlines if panel.picture else ()
    items = [_marked(outline.label, outline.marked) for outline in outlines]
    for bar in panel.bars:
        share = "" if bar.share is None else f" {bar.share:.1%}"
        items.append(_marked(bar.label + share, bar.marked))
    for line in panel.lines:
        items.append(" ".join(filter(None, (_marked(span.text, span.marked) for span in line))))
    return "; ".join(items)


def _marked(text: str, is_marked: bool) -> str:
    escaped = _text(text)
    return f"**{escaped}**" if is_marked and escaped else escaped


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(cell: Cell) -> str:
    text = _marked(cell.text, cell.tone == "bad")
    return f"{text} ({_text(cell.detail)})" if cell.detail else text


def _line(text: str) -> str:
    return _LIST_OR_RULE.sub(r"\1\\\2", _text(text))


def _text(text: str) -> str:
    return _INLINE.sub(r"\\\g<0>", printable(text.replace("\n", " ")).strip())
