"""`inspect`: each layer's error in INT8, and how much of it reaches the model's output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calib import backends, progress
from calib.analysis import probes
from calib.analysis.layers import LayerSensitivity, Sensitivity
from calib.backends.base import Backend
from calib.backends.export import place
from calib.calibration import Calibration
from calib.calibration.native import NativeModel
from calib.comparison.records import EXACT_SQNR_DB
from calib.comparison.samples import Samples
from calib.data import Batch, record
from calib.errors import OptionError
from calib.graph import Model, ModelSource
from calib.graph.editing import name_of
from calib.graph.rules import Layer, as_layer
from calib.graph.session import Session
from calib.metrics import Sqnr

DEFAULT_SAMPLES = 16


def inspect(
    model: ModelSource,
    calibration: Calibration,
    data: Any,
    *,
    backend: str | Backend = "onnxruntime",
    scheme: str | None = None,
    target: str | None = None,
    limit: int | None = DEFAULT_SAMPLES,
) -> Sensitivity:
    """Measure what each layer loses in INT8. It costs one float run for each layer and sample.

    Args:
        model: The model that was calibrated.
        calibration: Its calibration. Layers that it excludes are measured too.
        data: Anything that `as_loader` takes. Labels are not needed.
        backend: Whose layers and grids to measure. It need not be installed.
        scheme: As for `quantize`, and so is `target`.
        limit: The most samples to draw; `None` for all.
    """
    chosen, loaded = backends.backend(backend), onnx_model(model, calibration)
    with record(data, loaded.inputs, limit=limit) as recording:
        samples = Samples(recording, loaded.inputs, loaded.outputs, None, {})
        samples.warn_if_unlike(calibration.statistics)
        return measure(loaded, calibration, samples, chosen, scheme, target)


def onnx_model(source: ModelSource, calibration: Calibration) -> Model:
    model = calibration.model_for(source)
    if isinstance(model, NativeModel):
        raise OptionError(f"inspect and tune need an ONNX graph; {model.name} has none")
    return model


def measure(
    model: Model,
    calibration: Calibration,
    samples: Samples,
    backend: Backend,
    scheme: str | None,
    target: str | None,
    enough: int | None = None,
) -> Sensitivity:
    """Run the samples, or as many batches as hold `enough`, through the two probe graphs."""
    placed = place(backend, model, replace(calibration, excluded=()), scheme, target)
    twinned, twins = probes.with_twins(placed, calibration.adjustments)
    layers = filter(None, map(as_layer, placed.model.graph))
    tallies = [_Tally(layer, twins.get(name_of(layer.node))) for layer in layers]
    names = list(dict.fromkeys(name for tally in tallies for name in tally.tensors))
    outputs, seen = [spec.name for spec in model.outputs], 0
    with (
        # Unoptimised, so that Q/DQ means what it says on every CPU.
        Session(twinned, names, optimise=False) as look_inside,
        Session(probes.with_error_inputs(placed.model, list(twins)), outputs) as run,
        progress.task("Inspecting layers", min(samples.count, enough or samples.count)) as task,
    ):
        for batch in samples:
            tensors = dict(zip(names, look_inside(batch.inputs), strict=True))
            _add_batch(tallies, tensors, batch, samples, run)
            seen += batch.samples
            task.advance(batch.samples)
            if enough is not None and seen >= enough:
                break
    work = sum(tally.multiply_adds for tally in tallies)
    reasons = {**placed.sites.float_ops, **calibration.exclusions}
    records = [tally.record(work, reasons) for tally in tallies]
    return Sensitivity(model.name, backend.label, placed.scheme, seen, records)


def _add_batch(
    tallies: Sequence[_Tally],
    tensors: Mapping[str, np.ndarray],
    batch: Batch,
    samples: Samples,
    run: Session,
) -> None:
    def outputs_with(errors: list[np.ndarray]) -> list[np.ndarray]:
        return samples.without_padding(batch, run([*batch.inputs, *errors]))

    for tally in tallies:
        tally.add_own(*samples.without_padding(batch, [tensors[name] for name in tally.tensors]))
    integer = [tally for tally in tallies if tally.twin]
    wanted = outputs_with([probes.NO_ERROR] * len(integer))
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

    @property
    def tensors(self) -> list[str]:
        """The names of its input, its float result and its INT8 result."""
        floats = [name_of(self.layer.input), name_of(probes.result_of(self.layer))]
        return [*floats, self.twin.result] if self.twin else floats

    def add_own(self, x: np.ndarray, exact: np.ndarray, rounded: np.ndarray | None = None) -> None:
        sizes = {self.layer.input: x.size, self.layer.output: exact.size}
        self.multiply_adds += self.layer.multiply_adds(sizes.__getitem__)
        if self.twin and rounded is not None:
            self.own.update(rounded, exact)
            (low, high), half_step = self.twin.grid.limits, self.twin.grid.scale / 2
            self.clipped += int(np.count_nonzero((x < low - half_step) | (x > high + half_step)))
            self.inputs += x.size

    def add_effect(self, outputs: list[np.ndarray], wanted: list[np.ndarray]) -> None:
        for position, (output, reference) in enumerate(zip(outputs, wanted, strict=True)):
            if reference.dtype.kind not in "biuf":
                continue
            # Other shapes, as when a detector finds other boxes, count as all signal lost.
            comparable = output if output.shape == reference.shape else np.zeros_like(reference)
            self.effects.setdefault(position, Sqnr()).update(comparable, reference)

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
    return float(np.clip(min(known), -EXACT_SQNR_DB, EXACT_SQNR_DB)) if known else None
