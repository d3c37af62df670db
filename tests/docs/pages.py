"""The README and the manual, read as a Markdown renderer reads them."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    @property
    def file_name(self):
        """A block that starts with a comment such as `# sweep.toml` is that file's content."""
        named = re.match(r"# ([\w/]+\.(?:py|toml))\n", self.text)
        return named and named[1]

    @property
    def source(self):
        """The text, at the line numbers that it has in the page, for the sake of tracebacks."""
        return "\n" * self.line + self.text

    def commands(self):
        """The words of each shell command."""
        lines = self.text.replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line, comments=True))]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page):
    """Its code, in order. An indented block holds shell commands."""
    return [
        Block(page, token.map[0] + 1, token.info if token.type == "fence" else "sh", token.content)
        for token in tokens(page)
        if token.type in ("fence", "code_block")
    ]


def spans(page, kind):
    return [span for token in tokens(page) for span in token.children or () if span.type == kind]


def links(page):
    found = [span.attrs["href"] for span in spans(page, "link_open")]
    return found + [span.attrs["src"] for span in spans(page, "image")]


def anchors(page):
    """The fragment that GitHub gives each heading."""
    found = tokens(page)
    titles = [found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
