"""The methods of a result that has a page."""

from __future__ import annotations

from pathlib import Path
from uuid import uuid4

from calib.files import PathLike, atomic_write
from calib.pages import html, markdown
from calib.pages.blocks import Page


class Readable:
    """Gives HTML, Markdown and a notebook's view to a class that describes its page."""

    def to_html(self, path: PathLike | None = None) -> str:
        """One page that needs no other file, no script and no network. Written if given a path."""
        return _kept(html.document(self._page()), path)

    def to_markdown(self, path: PathLike | None = None) -> str:
        """The page without its charts, as for a CI summary. Written if given a path."""
        return _kept(markdown.document(self._page()), path)

    def to_json(self, path: PathLike) -> None:
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Write HTML or Markdown if the suffix says so, and otherwise JSON, which `load` reads.

        A failure leaves an earlier file intact.
        """
        suffix = Path(path).suffix.lower()
        if suffix in (".html", ".htm"):
            self.to_html(path)
        elif suffix in (".md", ".markdown"):
            self.to_markdown(path)
        else:
            self.to_json(path)

    def _repr_html_(self) -> str:
        # A notebook is one document, which may show even the same result twice.
        return html.fragment(self._page(), id_prefix=f"calib-{uuid4().hex[:12]}")

    def _page(self) -> Page:
        raise NotImplementedError


def _kept(text: str, path: PathLike | None) -> str:
    if path is not None:
        with atomic_write(path) as scratch:
            scratch.write_text(text, encoding="utf-8")
    return text
