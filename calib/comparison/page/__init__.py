"""A report as a page: the verdict and the table first, then the evidence, then the setup."""

from __future__ import annotations

from collections.abc import Sequence

from calib.comparison import table
from calib.comparison.gallery.records import Gallery
from calib.comparison.gate import Gate
from calib.comparison.layers.records import Evidence
from calib.comparison.page import layers, results, samples, tradeoff
from calib.comparison.records import Row, Setup
from calib.pages.blocks import Facts, Page, Section
from calib.text import counted


def describe(
    setup: Setup,
    gate: Gate,
    rows: Sequence[Row],
    passed: bool | None,
    evidence: Evidence | None,
    gallery: Gallery | None = None,
) -> Page:
    sections = [
        results.section(setup, gate, rows),
        *tradeoff.sections(setup, gate, rows),
        *samples.sections(gallery),
        *layers.format_sections(rows),
        *layers.sections(evidence),
        *layers.float_sections(rows),
        Section("Setup", [Facts(_facts(setup))]),
    ]
    verdict = results.verdict(setup, gate, rows, passed)
    return Page("Comparison", setup.model, verdict, sections, list(results.headlines(gate, rows)))


def _facts(setup: Setup) -> dict[str, str]:
    facts = table.facts(setup)
    if setup.calibration_samples:
        facts["Model"] += f" on {counted(setup.calibration_samples, 'sample')}"
    if setup.refinements:
        facts["Model"] += f", refined by {', '.join(setup.refinements)}"
    return facts
