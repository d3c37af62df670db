"""A page as GitHub-flavoured Markdown, without its charts."""

import re
from collections.abc import Iterable, Iterator

from calib.pages.blocks import Block, Cell, Facts, Folded, Notes, Page, Paragraph, Table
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


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(cell: Cell) -> str:
    text = f"**{_text(cell.text)}**" if cell.tone == "bad" else _text(cell.text)
    return f"{text} ({_text(cell.detail)})" if cell.detail else text


def _line(text: str) -> str:
    return _LIST_OR_RULE.sub(r"\1\\\2", _text(text))


def _text(text: str) -> str:
    return _INLINE.sub(r"\\\g<0>", printable(text.replace("\n", " ")).strip())
