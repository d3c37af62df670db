"""The sections of a report's page that look inside the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from calib.comparison.figures import DASH, SHOWN, decibels, percent, some
from calib.comparison.layers.records import (
    Distribution,
    Evidence,
    LayerSensitivity,
    is_finer,
    measured_formats,
    noise,
    worst_first,
)
from calib.comparison.page import causes, layer_charts
from calib.comparison.records import Row, row_name
from calib.pages import style
from calib.pages.blocks import Block, Cell, Chart, Charts, Folded, Key, Paragraph, Section, Table
from calib.text import counted

_TITLE = "Error by layer"
_HISTOGRAMS = (
    "The values that entered each layer on those samples, after any rescaling by refinement."
    " Values in the shade are clipped; empty space inside the range is precision thrown away."
)


def sections(evidence: Evidence | None) -> Iterator[Section]:
    if evidence is None:
        advice = "Not measured. Pass layer_samples=8 to compare, or --layer-samples 8."
        yield Section(_TITLE, [Paragraph(advice)])
    elif evidence.reason is not None:
        yield Section(_TITLE, [Paragraph(f"Not measured: {evidence.reason}")])
    else:
        yield Section(_TITLE, list(_errors(evidence)))
        yield from causes.sections(evidence.layers)
        if evidence.tensors:
            yield Section("Inputs of the worst layers", [_histograms(evidence)])


def format_sections(rows: Sequence[Row]) -> Iterator[Section]:
    if not (planned := [row for row in rows if row.formats]):
        return
    formats = list(dict.fromkeys(format for row in planned for format in row.shares))
    shares = [
        [Cell(row_name(row)), *(Cell(percent(row.shares.get(x, 0))) for x in formats)]
        for row in planned
    ]
    layers = dict.fromkeys(layer for row in planned for layer in row.formats)
    lines = [[Cell(x), *(Cell(row.formats.get(x, DASH)) for row in planned)] for x in layers]
    every = Table(["layer", *map(row_name, planned)], lines, left=range(len(planned) + 1))
    by_row = Table(["share of the work", *formats], shares, left={0})
    yield Section("Formats", [by_row, Folded("Each layer's format", every)])


def float_sections(rows: Sequence[Row]) -> Iterator[Section]:
    blocks: list[Block] = []
    for row in rows:
        if row.precision == "int8" and row.ran:
            blocks += _float_operators(row)
    if blocks:
        yield Section("What stayed float, and why", blocks)


def _errors(evidence: Evidence) -> Iterator[Block]:
    layers = evidence.layers
    yield Paragraph(
        f"Each layer alone in {measured_formats(layers)}, with the {evidence.scheme} scales of"
        f" {evidence.backend}, run on ONNX Runtime over {counted(evidence.samples, 'sample')}."
        " Output dB is the SQNR that it leaves at the model's output, and own dB that of its own"
        " result; lower is worse."
    )
    total = sum(noise(layer) for layer in layers if not is_finer(layer)) or 1.0
    shares = [None if is_finer(layer) else noise(layer) / total for layer in layers]
    keys = [Key("output dB", style.COLOURS[0], "●"), Key("own dB", style.GREY, "▲")]
    if any(is_finer(layer) and layer.output_sqnr_db is not None for layer in layers):
        keys.append(Key("output dB of a layer that has a finer format", style.COLOURS[0], "○"))
    draw = partial(layer_charts.draw_errors, layers=layers, shares=shares)
    caption = "Layers' errors add up only roughly, so the shares are a guide."
    yield Charts([Chart("Where the error comes from", caption, draw, style.WIDE, keys)], across=1)

    places = {layer: place for place, layer in enumerate(layers)}
    lines = [_line(each, places[each] + 1, shares[places[each]]) for each in worst_first(layers)]
    titles = [
        "#",
        "layer",
        "operator",
        "format",
        "noise",
        "output dB",
        "own dB",
        "clipped",
        "compute",
    ]
    yield Table(titles, lines[:SHOWN], left={0, 1, 2, 3})
    if rest := lines[SHOWN:]:
        yield Folded(f"The other {counted(len(rest), 'layer')}", Table(titles, rest, {0, 1, 2, 3}))


def _line(layer: LayerSensitivity, number: int, share: float | None) -> list[Cell]:
    return [
        Cell(str(number), tone="muted"),
        Cell(layer.name, "stays float" if layer.float_reason else ""),
        Cell(layer.operator),
        Cell(layer.format or DASH),
        Cell(percent(share)),
        *(Cell(decibels(value)) for value in (layer.output_sqnr_db, layer.sqnr_db)),
        *(Cell(percent(value)) for value in (layer.clipped_share, layer.compute_share)),
    ]


def _histograms(evidence: Evidence) -> Charts:
    numbered = {layer.name: (number, layer) for number, layer in enumerate(evidence.layers, 1)}

    def chart(values: Distribution) -> Chart:
        (low, high), (number, layer) = values.limits, numbered[values.layer]
        caption = (
            f"Into #{number}, {layer.name}. The dashed range, {low:.3g} to {high:.3g},"
            f" clips {percent(layer.clipped_share)} of the values."
        )
        draw = partial(layer_charts.draw_histogram, values=values)
        return Chart(values.tensor, caption, draw, style.THIRD)

    return Charts([chart(values) for values in evidence.tensors], 3, _HISTOGRAMS)


def _float_operators(row: Row) -> Iterator[Block]:
    name = row_name(row)
    if not row.float_ops:
        yield Paragraph(f"{name} reports no operator in float.")
        return
    by_reason: dict[str, list[str]] = {}
    for node, reason in row.float_ops.items():
        by_reason.setdefault(reason, []).append(node)
    yield Paragraph(f"{name} keeps {counted(len(row.float_ops), 'operator')} in float.")
    lines = [
        [Cell(reason), Cell(some(nodes)), Cell(str(len(nodes)))]
        for reason, nodes in by_reason.items()
    ]
    yield Table(["why", "operators", "count"], lines[:SHOWN], left={0, 1})
    if len(lines) > SHOWN or max(map(len, by_reason.values())) > SHOWN:
        every = [[Cell(node), Cell(reason)] for node, reason in row.float_ops.items()]
        yield Folded(f"All {len(every)}", Table(["operator", "why"], every, left={0, 1}))
