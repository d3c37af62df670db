"""A page as HTML."""

from itertools import count
from typing import Any

from calib.pages.blocks import Chart, Page
from calib.pages.svg import as_svg
from calib.text import printable_lines


def document(page: Page) -> str:
    return _render("document.html", page, "calib")


def fragment(page: Page, id_prefix: str) -> str:
    """For use inside another document: its styles reach nothing else, and its ids are its own."""
    return _render("page.html", page, id_prefix)


def _render(template: str, page: Page, id_prefix: str) -> str:
    import jinja2
    from markupsafe import Markup

    numbers = count()

    def svg(chart: Chart) -> Markup:
        return Markup(as_svg(chart, f"{id_prefix}-{next(numbers)}"))

    def shown(value: Any) -> Any:
        is_text = isinstance(value, str) and not isinstance(value, Markup)
        return printable_lines(value) if is_text else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("calib.pages", "templates"),
        autoescape=True,
        finalize=shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(svg=svg, kind=lambda block: type(block).__name__)
    return environment.get_template(template).render(page=page)
