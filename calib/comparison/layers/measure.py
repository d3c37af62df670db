"""Each layer's error in w8a8, how much of it reaches the model's output, and why."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from calib.calibration import Calibration
from calib.calibration.graphs import rescaled
from calib.calibration.planning import require_integer_layers
from calib.comparison.layers.diagnosis import diagnosed
from calib.comparison.layers.probe import Probe
from calib.comparison.layers.records import (
    Distribution,
    LayerSensitivity,
    Sensitivity,
    is_bad,
    is_coarser,
    worst_first,
)
from calib.comparison.layers.tally import Tally
from calib.comparison.layers.trials import try_remedies
from calib.comparison.records import bounded
from calib.comparison.samples import Samples
from calib.formats.format import FLOAT, W8A8
from calib.graph import Model
from calib.graph.recurrent import Recurrence
from calib.plan.decisions import Choice
from calib.plan.plan import Plan

_WORST_TENSORS = 6


def measure(
    model: Model,
    calibration: Calibration,
    samples: Samples,
    plan: Plan,
    label: str,
    enough: int | None = None,
) -> tuple[Sensitivity, list[Distribution]]:
    """Probe the layers on the samples, or on as many batches as hold `enough`.

    Gives every layer's errors, and the inputs of the worst layers that do not stay float.
    """
    # Layers that have a finer format are measured in w8a8 too, to show what they would lose.
    coarser = {name: x for name, x in plan.choices.items() if is_coarser(x.format)}
    usual = dict.fromkeys(plan.outline.layers, Choice(W8A8.name, ""))
    coarsest = replace(plan, choices=usual | coarser)
    require_integer_layers(coarsest, model)
    floats, adjustments = rescaled(calibration, model), calibration.adjustments
    with ExitStack() as resources:
        probe = Probe(model, floats, coarsest, adjustments, samples, enough, resources)
        tallies, seen = _tally(probe, coarser)
        records = _records(tallies, plan)
        bad = {name: x for name, x in tallies.items() if x.inputs and is_bad(records[name])}
        linear = {name: x for name, x in bad.items() if not isinstance(x.layer, Recurrence)}
        for name, trials in try_remedies(probe, linear).items():
            records[name] = diagnosed(records[name], bad[name], trials, plan, calibration)
    layers = list(records.values())
    found = Sensitivity(model.name, label, plan.scheme, seen, layers, plan.shares)
    return found, _worst_inputs(tallies, layers)


def _tally(probe: Probe, coarser: Collection[str]) -> tuple[dict[str, Tally], int]:
    """Each layer's sums, and the samples that they cover. Only w8a8 has its input looked at."""
    encodings = {name: twin.input for name, twin in probe.twins.items() if name not in coarser}
    tallies = {name: Tally(layer, encodings.get(name)) for name, layer in probe.layers.items()}
    samples = 0
    for batch, seen in probe.batches("Inspecting layers"):
        wanted = probe.float_outputs(batch)
        for name, tally in tallies.items():
            tally.add(probe.without_padding(batch, name, seen[name]))
            if name in probe.twins:
                tally.effect.update(probe.outputs_with(batch, name, seen[name].error), wanted)
        samples += batch.samples
    return tallies, samples


def _records(tallies: Mapping[str, Tally], plan: Plan) -> dict[str, LayerSensitivity]:
    work = sum(tally.multiply_adds for tally in tallies.values())
    if plan.work:  # Other operators, such as an Einsum, work with weights too.
        work *= sum(plan.work.values()) / (sum(plan.work[name] for name in plan.layers) or 1)
    reasons, formats = plan.float_ops, plan.formats
    return {
        name: LayerSensitivity(
            name=name,
            operator=tally.layer.node.op_type,
            sqnr_db=bounded(tally.own.value),
            output_sqnr_db=tally.effect.value,
            clipped_share=tally.clipped / tally.inputs if tally.inputs else None,
            compute_share=tally.multiply_adds / work if work else 0.0,
            float_reason=reasons.get(name),
            format=formats.get(name, FLOAT.name),
        )
        for name, tally in tallies.items()
    }


def _worst_inputs(
    tallies: Mapping[str, Tally], records: Sequence[LayerSensitivity]
) -> list[Distribution]:
    worst: dict[str, Distribution] = {}
    for record in worst_first(records):
        if record.float_reason is None and (values := tallies[record.name].distribution()):
            worst.setdefault(values.tensor, values)
    return list(worst.values())[:_WORST_TENSORS]
