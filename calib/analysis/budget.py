"""`tune`: keep the least work in float that meets an accuracy budget."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

from calib.analysis.halves import split
from calib.analysis.search import Choice, cheapest_choice
from calib.analysis.sensitivity import DEFAULT_SAMPLES
from calib.analysis.tuning import Tuning
from calib.backends.process import ChildRunner
from calib.backends.process.handle import DEFAULT_TIMEOUT
from calib.calibration import Calibration
from calib.calibration.planning import choose_backend, plan_for, require_integer_layers
from calib.comparison import options
from calib.comparison.bench import Bench
from calib.comparison.figures import decibels, percent
from calib.comparison.layers.measure import measure
from calib.comparison.layers.records import LayerSensitivity
from calib.comparison.limits import Limits
from calib.comparison.records import Row
from calib.comparison.samples import draw_samples
from calib.comparison.scoring import Metric
from calib.cpus import usable_cpus
from calib.errors import BackendError, check_count
from calib.formats.format import FLOAT
from calib.graph import ModelSource
from calib.interface.base import Backend
from calib.plan.decisions import Choice as FormatChoice
from calib.plan.plan import Plan


def tune(
    model: ModelSource,
    calibration: Calibration,
    data: Any,
    *,
    backend: str | Backend | None = None,
    plan: Plan | None = None,
    max_drop: float | None = None,
    metric: Metric | None = None,
    min_sqnr_db: float | None = None,
    scheme: str | None = None,
    target: str | None = None,
    shapes: Mapping[str, Any] | None = None,
    threads: int | None = None,
    batch_size: int | None = None,
    limit: int | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    use_labels: bool = True,
) -> Tuning:
    """Find the layers to keep in float on half of the data, and judge the result on the other.

    Args:
        model: The model that was calibrated.
        calibration: Its calibration. What it excludes stays excluded.
        data: Anything that `as_loader` takes, with or without labels; not the calibration data.
        backend: The one that builds and runs every trial, as for `quantize`.
        plan: The plan to start from; by default the calibration's own.
        max_drop: With `min_sqnr_db` and `metric`, the budget: it is the gate of `compare`. The
            other options are those of `compare` too.
    """
    threads = usable_cpus() if threads is None else threads
    options.check_gate(max_drop, metric, min_sqnr_db)
    limits = Limits(max_drop, min_sqnr_db)
    options.check_timeout(timeout)
    check_count("threads", threads)
    check_count("batch_size", batch_size, optional=True)
    chosen, loaded = choose_backend(backend, plan, target), calibration.onnx_model(model)
    plan = plan_for(calibration, loaded, chosen, scheme, target, plan)
    require_integer_layers(plan, loaded)
    scheme, target = plan.scheme, plan.target
    if not chosen.can_be_simulated:
        chosen.require()

    with ExitStack() as resources:
        samples = resources.enter_context(
            draw_samples(data, loaded, calibration, limit, batch_size, shapes, use_labels)
        )
        searched, held_out = split(samples, resources)
        all_shapes = {**samples.free_shapes, **(shapes or {})}
        bench = Bench(loaded, calibration, searched, all_shapes, int(threads), timeout, resources)
        judge = _Judge(bench, chosen, scheme, target, metric, limits)
        found, _ = measure(loaded, calibration, searched, plan, chosen.label, DEFAULT_SAMPLES)
        layers = [layer for layer in found.layers if layer.float_reason is None]

        @cache
        def trial(choice: Choice) -> Row:
            return judge(calibration.following(_keep_in_float(plan, choice), loaded))

        def is_enough(choice: Choice) -> bool:
            """A search for the least would otherwise use up the allowance for sampling error."""
            row = trial(choice)
            return bool(row.passed) and not (choice and judge.gate.exceeds_max_drop(row))

        before = trial(frozenset())
        choice = cheapest_choice(layers, is_enough)
        kept = choice or frozenset()
        tuned_plan = _keep_in_float(plan, kept)
        tuned = calibration.following(tuned_plan, loaded)
        verdict = None
        if choice is not None:
            unseen = replace(bench, samples=held_out)
            verdict = _Judge(unseen, chosen, scheme, target, metric, limits)(tuned)
        return Tuning(
            calibration=tuned,
            plan=tuned_plan,
            layers=[layer for layer in layers if layer in kept],
            gate=judge.gate,
            before=before,
            searched=trial(kept),
            held_out=verdict,
            searched_samples=searched.count,
            held_out_samples=held_out.count,
            trials=trial.cache_info().currsize,
            sensitivity=found,
        )


class _Judge:
    """Builds calibrations on one backend, and gates them on one set of samples."""

    def __init__(
        self,
        bench: Bench,
        backend: Backend,
        scheme: str | None,
        target: str | None,
        metric: Metric | None,
        limits: Limits,
    ) -> None:
        self._bench, self._backend, self._scheme, self._target = bench, backend, scheme, target
        self._reference = bench.evaluate([], metric)
        self.gate = limits.gate(self._reference)

    def __call__(self, calibration: Calibration) -> Row:
        with ExitStack() as resources:
            bench = replace(self._bench, calibration=calibration, resources=resources)
            entry = bench.enter(self._backend, "int8", self._scheme, self._target, requested=True)
            if entry.backend is None or entry.program is None:
                raise BackendError(f"{entry.name} could not be built: {entry.row.reason}")
            child = ChildRunner(entry.backend, entry.program, bench.threads, timeout=bench.timeout)
            with child as runner:
                entry.add_scores(self._reference.score(runner, entry.name), self._reference.scores)
        return self.gate.judge(entry.row)


def _keep_in_float(plan: Plan, choice: Choice) -> Plan:
    layers = sorted(choice, key=lambda layer: layer.name)
    kept = {layer.name: FormatChoice(FLOAT.name, _reason(layer)) for layer in layers}
    return replace(plan, choices={**plan.choices, **kept})


def _reason(layer: LayerSensitivity) -> str:
    return (
        "kept in float for the accuracy budget: alone in INT8 it leaves an output SQNR of "
        f"{decibels(layer.output_sqnr_db)} dB, for {percent(layer.compute_share)} of the work"
    )
