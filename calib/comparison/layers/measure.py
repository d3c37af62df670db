"""Each layer's error in INT8, and how much of it reaches the model's output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calib import progress
from calib.calibration import Calibration, probes
from calib.calibration.planning import require_integer_layers, rescaled
from calib.comparison.layers.records import Distribution, LayerSensitivity, Sensitivity, worst_first
from calib.comparison.records import bounded
from calib.comparison.samples import Samples
from calib.data import Batch
from calib.errors import ModelError
from calib.formats.format import FLOAT
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.operators import rule_of
from calib.graph.rules import Layer, as_layer
from calib.graph.session import Session
from calib.metrics import Sqnr
from calib.plan.plan import Plan
from calib.stats.histogram import Histogram

_WORST_TENSORS = 6
_BINS = 64


def measure(
    model: Model,
    calibration: Calibration,
    samples: Samples,
    plan: Plan,
    label: str,
    enough: int | None = None,
) -> tuple[Sensitivity, list[Distribution]]:
    """Run the samples, or as many batches as hold `enough`, through the two probe graphs.

    Gives every layer's errors, and the inputs of the worst layers that run in INT8.
    """
    floats = rescaled(calibration, model)
    # Layers that were told to stay float are measured too, to show what they would lose.
    unkept = {name: x for name, x in plan.choices.items() if x.format != FLOAT.name}
    widest = replace(plan, choices=unkept)
    require_integer_layers(widest, model)
    twinned, twins = probes.with_twins(floats, widest, calibration.adjustments)
    layers = list(filter(None, map(as_layer, floats.graph)))
    tallies = [_Tally(layer, twins.get(name_of(layer.node))) for layer in layers]
    names = list(dict.fromkeys(name for tally in tallies for name in tally.tensors))
    outputs, seen = [spec.name for spec in model.outputs], 0
    with (
        # Unoptimised, so that Q/DQ means what it says on every CPU.
        Session(twinned, names, optimise=False) as look_inside,
        Session(probes.with_error_inputs(floats, list(twins)), outputs) as run,
        _open_reference(model, outputs) as reference,
        progress.task("Inspecting layers", min(samples.count, enough or samples.count)) as task,
    ):
        for batch in samples:
            tensors = dict(zip(names, look_inside(batch.inputs), strict=True))
            _add_batch(tallies, tensors, batch, samples, run, reference)
            seen += batch.samples
            task.advance(batch.samples)
            if enough is not None and seen >= enough:
                break
    work = sum(tally.multiply_adds for tally in tallies)
    if plan.work:  # Other operators, such as an LSTM, work with weights too.
        work *= sum(plan.work.values()) / (sum(plan.work[name] for name in plan.layers) or 1)
    records = [tally.record(work, plan.float_ops) for tally in tallies]
    found = Sensitivity(model.name, label, plan.scheme, seen, records)
    return found, _worst_inputs(tallies, records)


def _open_reference(model: Model, outputs: Sequence[str]) -> Session:
    """The user's own graph, unless it runs only once it is normalised."""
    try:
        return Session(model.original(), outputs)
    except ModelError:
        return Session(model.onnx, outputs)


def _worst_inputs(
    tallies: Sequence[_Tally], records: Sequence[LayerSensitivity]
) -> list[Distribution]:
    by_layer = {name_of(tally.layer.node): tally for tally in tallies}
    worst: dict[str, Distribution] = {}
    for record in worst_first(records):
        if record.float_reason is None and (values := by_layer[record.name].distribution()):
            worst.setdefault(values.tensor, values)
    return list(worst.values())[:_WORST_TENSORS]


def _add_batch(
    tallies: Sequence[_Tally],
    tensors: Mapping[str, np.ndarray],
    batch: Batch,
    samples: Samples,
    run: Session,
    reference: Session,
) -> None:
    def outputs_with(errors: list[np.ndarray]) -> list[np.ndarray]:
        return samples.without_padding(batch, run([*batch.inputs, *errors]))

    for tally in tallies:
        tally.add_own(*samples.without_padding(batch, [tensors[name] for name in tally.tensors]))
    integer = [tally for tally in tallies if tally.twin]
    wanted = samples.without_padding(batch, reference(batch.inputs))
    for tally in integer:
        _, exact, rounded = (tensors[name] for name in tally.tensors)
        error = np.subtract(rounded, exact, out=np.zeros_like(exact), where=np.isfinite(exact))
        errors = [error if each is tally else probes.NO_ERROR for each in integer]
        tally.add_effect(outputs_with(errors), wanted)


@dataclass(eq=False)
class _Tally:
    """One layer's sums so far. A layer with no integer form has no twin."""

    layer: Layer
    twin: probes.Twin | None
    own: Sqnr = field(default_factory=Sqnr)
    effects: dict[int, Sqnr] = field(default_factory=dict)  # By the output's position.
    multiply_adds: float = 0.0
    inputs: int = 0
    clipped: int = 0
    histogram: Histogram = field(default_factory=Histogram)  # Of its input.

    @property
    def tensors(self) -> list[str]:
        """The names of its input, its float result and its INT8 result."""
        floats = [name_of(self.layer.input), name_of(probes.result_of(self.layer))]
        return [*floats, self.twin.result] if self.twin else floats

    def add_own(self, x: np.ndarray, exact: np.ndarray, rounded: np.ndarray | None = None) -> None:
        if formula := rule_of(self.layer.node).multiply_adds:
            self.multiply_adds += formula(
                self.layer.node, lambda value: x.size if value is self.layer.input else exact.size
            )
        if self.twin and rounded is not None:
            self.own.update(rounded, exact)
        if encoding := self.twin and self.twin.input:
            (low, high), half_step = encoding.limits, encoding.scale / 2
            self.clipped += int(np.count_nonzero((x < low - half_step) | (x > high + half_step)))
            self.inputs += x.size
            self.histogram += Histogram.of(x[np.isfinite(x)])

    def add_effect(self, outputs: list[np.ndarray], wanted: list[np.ndarray]) -> None:
        # The numbers of classes are no signal, so they count only where there is nothing else.
        kinds = "f" if any(each.dtype.kind == "f" for each in wanted) else "biu"
        for position, (output, reference) in enumerate(zip(outputs, wanted, strict=True)):
            if reference.dtype.kind not in kinds:
                continue
            # Other shapes, as when a detector finds other boxes, count as all signal lost.
            comparable = output if output.shape == reference.shape else np.zeros_like(reference)
            self.effects.setdefault(position, Sqnr()).update(comparable, reference)

    def distribution(self) -> Distribution | None:
        lower, upper, counts = self.histogram.bins()
        if self.twin is None or self.twin.input is None or not counts.size:
            return None
        low, high = map(float, self.twin.input.limits)
        span = [min(float(lower[0]), low), max(float(upper[-1]), high)]
        # The count below each new edge, with values spread evenly inside the old bins.
        above = np.cumsum(counts)
        knots = np.ravel([lower, upper], "F"), np.ravel([above - counts, above], "F")
        below = np.interp(np.linspace(span[0], span[1], _BINS + 1)[1:-1], *knots)
        binned = np.diff([0, *below, above[-1]]).round(2).tolist()
        tensor, layer = name_of(self.layer.input), name_of(self.layer.node)
        return Distribution(tensor, layer, span, binned, [low, high])

    def record(self, work: float, reasons: Mapping[str, str]) -> LayerSensitivity:
        name = name_of(self.layer.node)
        return LayerSensitivity(
            name=name,
            operator=self.layer.node.op_type,
            sqnr_db=_worst([self.own]),
            output_sqnr_db=_worst(list(self.effects.values())),
            clipped_share=self.clipped / self.inputs if self.inputs else None,
            compute_share=self.multiply_adds / work if work else 0.0,
            float_reason=reasons.get(name),
        )


def _worst(ratios: Sequence[Sqnr]) -> float | None:
    known = [ratio.value for ratio in ratios if ratio.value is not None]
    return bounded(min(known, default=None))
