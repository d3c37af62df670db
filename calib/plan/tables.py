"""How each embedding table is stored. Looking rows up takes no time, so only size is at stake."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from calib.formats import Format
from calib.formats.format import FLOAT, NAMED_FORMATS, W4_BY_SIZE, W8, LayerFormat
from calib.graph.editing import name_of
from calib.graph.operators import Role, role
from calib.graph.rules import as_layer
from calib.graph.tables import Table, as_table

if TYPE_CHECKING:
    from calib.plan.decisions import Choice, PlannedLayer

_LARGEST_WEIGHT = 1e4  # A value this large is a mask, not an embedding.
# A table with a smaller share of the weights, such as the position table, is not worth 4-bit error.
_LARGE_SHARE = 0.05


class TableStep(NamedTuple):
    """What planning needs to know of a table."""

    share: float  # Its share of the model's weights.
    tied_to: str | None  # The layer that has the same weights.
    flaw: str | None  # Why it must stay float.


@dataclass(frozen=True)
class PlannedTable:
    """How one embedding table is stored.

    Attributes:
        name: The name of its Gather node.
        format: `"w8"`, `"float"`, or a 4-bit format such as `"w4"`.
        reason: Why it has that format.
        tied_to: The layer whose weights it reads, if the two are stored once.
    """

    name: str
    format: str
    reason: str
    tied_to: str | None = None

    @property
    def weights(self) -> Format | None:
        return NAMED_FORMATS[self.format].weights


def table_steps(graph: ir.Graph) -> dict[str, TableStep]:
    tables = list(filter(None, map(as_table, graph)))
    layers = list(filter(None, map(as_layer, graph))) if tables else []
    total = sum(x.const_value.size for x in graph.initializers.values() if x.const_value)
    return {
        name_of(table.node): TableStep(
            table.tensor.size / max(total, table.tensor.size),
            name_of(tied.node) if (tied := table.tied_layer(layers)) else None,
            _flaw(table),
        )
        for table in tables
    }


def _flaw(table: Table) -> str | None:
    weights = table.weights
    if not max(weights.max(), -weights.min()) < _LARGEST_WEIGHT:
        return "it holds masks, or values that are not finite"
    if not all(as_table(x) or role(x) is Role.LAYER for x in table.source.consumers()):
        return "other nodes read it in float"
    return None


def storage_for(weights: Format | None) -> LayerFormat | None:
    """The table format for this weight format, or `None` if there is none, as for fp8."""
    if weights is None:
        return FLOAT
    if weights.block_size:
        return W4_BY_SIZE.get(weights.block_size)
    return W8 if weights.signed().dtype == "int8" else None


def obstacle_to_table(
    step: TableStep, format: LayerFormat | None, offered: Collection[LayerFormat]
) -> str | None:
    """Why a table cannot have a format, if it cannot."""
    if format == FLOAT:
        return None
    if format not in offered:
        names = [each.name for each in (*offered, FLOAT) if ":" not in each.name]
        return f"the backend keeps tables only in {', '.join(names)}"
    return step.flaw


def decide_tables(
    steps: Mapping[str, TableStep],
    offered: Collection[LayerFormat],
    by_default: bool,
    layers: Mapping[str, PlannedLayer],
    choices: Mapping[str, Choice],
) -> dict[str, PlannedTable]:
    """Each table's format. Unless `by_default`, tables stay float if nothing was asked for."""
    stored = {k: storage_for(x.weights.format if x.weights else None) for k, x in layers.items()}
    usual = next((format for format, _ in Counter(stored.values()).most_common(1)), None)
    four_bits = usual if usual and usual.on_request else None
    tables = {}
    for name, step in steps.items():
        tied = stored[step.tied_to] if step.tied_to else None
        if name in choices:
            format, reason = NAMED_FORMATS[choices[name].format], choices[name].reason
        elif not (by_default or four_bits):
            tables[name] = PlannedTable(name, FLOAT.name, "plain INT8 leaves tables in float")
            continue
        elif tied:
            format, reason = tied, f"it is tied to {step.tied_to!r}, and stored once"
        elif four_bits and step.share >= _LARGE_SHARE:
            format, reason = four_bits, "most layers have 4-bit weights"
        else:
            format = W8
            reason = "4 bits would save little" if four_bits else "tables take 8 bits by default"
        if obstacle := obstacle_to_table(step, format, offered):
            format, reason = FLOAT, obstacle
        is_tied = format == tied and bool(offered) and not step.flaw
        tables[name] = PlannedTable(name, format.name, reason, step.tied_to if is_tied else None)
    return tables
