"""Turning a user's pattern and format into a choice for each layer, or an error."""

from calib.errors import OptionError
from calib.formats.format import FLOAT, NAMED_FORMATS, usual_name
from calib.graph.selection import select
from calib.plan.decisions import Choice, obstacle_to
from calib.plan.outline import Outline
from calib.plan.placement import Placement
from calib.plan.tables import obstacle_to_table, storage_for


def matching(outline: Outline, pattern: str) -> list[str]:
    """The layers and tables that match a name, a glob or an operator type."""
    names = (*outline.layers, *outline.tables)
    return select(pattern, {name: outline.steps[name].operator for name in names}, "layer")


def choices_for(
    outline: Outline, backend: str, pattern: str, name: str
) -> dict[str, Choice | None]:
    """A choice for each match that can take the format.

    A table gets `None` if its format is to follow that of the layers.
    """
    format, reason = usual_name(name), f"it was asked for, by {pattern!r}"
    matched = matching(outline, pattern)
    layers = {x: obstacle_to(outline, x, format, {}) for x in matched if x in outline.layers}
    if layers:
        _require_kernels(outline.placement, backend, format)
    stored = storage_for(NAMED_FORMATS[format].weights) if format in NAMED_FORMATS else None
    tables = {
        name: obstacle_to_table(step, stored, outline.placement.tables)
        for name, step in outline.tables.items()
        if name in matched
    }
    if all((layers or tables).values()):
        first, obstacle = next(iter((layers or tables).items()))
        kind = "layer" if layers else "table"
        raise OptionError(f"{kind} {first!r} cannot be {format} on {backend}: {obstacle}")
    choices: dict[str, Choice | None] = {
        name: Choice(format, reason, True) for name, obstacle in layers.items() if not obstacle
    }
    if layers and pattern == "*" and format != FLOAT.name:
        return choices | dict.fromkeys(tables)
    able = (name for name, obstacle in tables.items() if not obstacle)
    return choices | {name: Choice(stored.name, reason, True) for name in able if stored}


def _require_kernels(placement: Placement, backend: str, format: str) -> None:
    known = [*dict.fromkeys(row.format.name for row in placement.rows), FLOAT.name]
    if format not in known:
        sizes = [name for name in known if _family(name) == _family(format)]
        choices = ", ".join(sizes or dict.fromkeys(map(_family, known)))
        why = "".join(f" ({x})" for name, x in placement.lacks if name == _family(format))
        raise OptionError(f"{backend} has no format {format!r}{why}; choose from {choices}")


def _family(format: str) -> str:
    """The name without its block size."""
    return str(format).partition(":")[0]
