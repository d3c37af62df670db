"""A chart as an SVG element that can share a document with others."""

import io
import re
import threading
import warnings
from xml.etree import ElementTree

from calib.pages.blocks import Chart
from calib.pages.style import SETTINGS
from calib.text import printable

_SVG = "{http://www.w3.org/2000/svg}"
_REFERENCE = re.compile(r"^(url\()?#([\w-]+)")

_settings_lock = threading.Lock()


def as_svg(chart: Chart, id_prefix: str) -> str:
    root = ElementTree.fromstring(_drawn(chart))
    for parent in list(root.iter()):
        # Matplotlib's style sheet selects `*`, which inline would be the whole document.
        parent[:] = [x for x in parent if x.tag not in (f"{_SVG}style", f"{_SVG}metadata")]
    for element in root.iter():  # HTML needs no namespaces.
        element.tag = _local(element.tag)
        element.attrib = {_local(name): value for name, value in element.items()}
    _own_ids(root, id_prefix)
    root.attrib = {
        "viewBox": root.attrib["viewBox"],
        "role": "img",
        "aria-label": printable(chart.title),
    }
    return ElementTree.tostring(root, encoding="unicode")


def _drawn(chart: Chart) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    # The SVG writer reads only the global settings, so they are swapped for this long.
    with _settings_lock, matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(SETTINGS)
        # Text stays text, so the browser's fonts count and Matplotlib's do not.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=chart.inches, layout="constrained")
        chart.draw(figure)
        figure.savefig(file := io.BytesIO(), format="svg")
    return file.getvalue()


def _own_ids(root: ElementTree.Element, prefix: str) -> None:
    """Rename the ids that are referred to, and drop the others."""
    renamed: dict[str, str] = {}
    for element in root.iter():
        for name in ("href", "clip-path"):
            if found := _REFERENCE.match(value := element.get(name, "")):
                new = renamed.setdefault(found[2], f"{prefix}-{len(renamed)}")
                element.set(name, value.replace(found[2], new))
    for element in root.iter():
        if (old := element.attrib.pop("id", None)) in renamed:
            element.set("id", renamed[old])


def _local(name: str) -> str:
    return name.rpartition("}")[2]
