"""`tune`: the search of `calibrate`, with the gate of `compare` as its goal."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from calib.analysis.halves import split
from calib.analysis.sensitivity import DEFAULT_SAMPLES
from calib.analysis.tuning import Tuning
from calib.backends.process import ChildRunner
from calib.backends.process.handle import DEFAULT_TIMEOUT
from calib.calibration import Calibration, probes
from calib.calibration.graphs import rescaled
from calib.calibration.judge import Judge
from calib.calibration.layer_noise import measure_noise
from calib.calibration.planning import choose_backend, plan_for, plan_on, require_integer_layers
from calib.calibration.table_noise import measure_tables
from calib.comparison import options
from calib.comparison.bench import Bench
from calib.comparison.layers.measure import measure
from calib.comparison.limits import Limits
from calib.comparison.own_metric import Metric
from calib.comparison.records import Row
from calib.comparison.samples import Samples, draw_samples
from calib.comparison.tasks import Task
from calib.comparison.tasks.lookup import task_if_given
from calib.cpus import usable_cpus
from calib.errors import BackendError, check_count
from calib.graph import Model, ModelSource
from calib.interface.base import Backend
from calib.plan import search
from calib.plan.plan import Plan

_MOST_RETURNS = 12  # The most trials to spend on undoing moves.


def tune(
    model: ModelSource,
    calibration: Calibration,
    data: Any,
    *,
    backend: str | Backend | None = None,
    plan: Plan | None = None,
    task: str | Task | None = None,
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
    """Find the fastest formats that meet a budget on half of the data, and judge on the other.

    Args:
        model: The model that was calibrated.
        calibration: Its calibration. What it excludes stays excluded.
        data: Anything that `as_loader` takes, with or without labels; not the calibration data.
        backend: The one that builds and runs every trial, as for `quantize`.
        plan: The plan to start from; by default the calibration's own.
        max_drop: With `task`, `min_sqnr_db` and `metric`, the budget: it is the gate of `compare`.
            The other options are those of `compare` too.
    """
    threads = usable_cpus() if threads is None else threads
    task = task_if_given(task)
    options.check_gate(max_drop, metric, min_sqnr_db, task)
    limits = Limits(max_drop, min_sqnr_db)
    options.check_timeout(timeout)
    check_count("threads", threads)
    check_count("batch_size", batch_size, optional=True)
    chosen, loaded = choose_backend(backend, plan, target), calibration.onnx_model(model)
    given, plan = plan, plan_for(calibration, loaded, chosen, scheme, target, plan)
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
        bench = Bench(
            loaded, calibration, searched, all_shapes, int(threads), timeout, resources, task
        )
        judge = _Judge(bench, chosen, scheme, target, metric, limits)
        found, _ = measure(loaded, calibration, searched, plan, chosen.label, DEFAULT_SAMPLES)
        rows: dict[str, Row] = {}

        def trial(candidate: Plan) -> Row:
            if candidate.signature not in rows:
                rows[candidate.signature] = judge(calibration.tuned_to(candidate, loaded))
            return rows[candidate.signature]

        def is_enough(candidate: Plan) -> bool:
            """Whether a plan passes without the allowance for sampling error, which a search would
            use up.
            """
            row = trial(candidate)
            return bool(row.passed) and not judge.gate.exceeds_max_drop(row)

        before = trial(plan)
        tuned = plan if before.passed else _finer(calibration, loaded, plan, searched, is_enough)
        is_new = tuned is not None and (given is not None or tuned is not plan)
        result = calibration.tuned_to(tuned or plan, loaded) if is_new else calibration
        verdict = None
        if tuned is not None:
            unseen = replace(bench, samples=held_out, task=judge.task)
            verdict = _Judge(unseen, chosen, scheme, target, metric, limits)(result)
        tuned = tuned or plan
        return Tuning(
            calibration=result,
            plan=tuned,
            layers=[x for x in found.layers if tuned.formats[x.name] != plan.formats[x.name]],
            gate=judge.gate,
            before=before,
            searched=trial(tuned),
            held_out=verdict,
            searched_samples=searched.count,
            held_out_samples=held_out.count,
            trials=len(rows),
            sensitivity=found,
            task=judge.task_name,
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
        # The held-out half is judged by the same task, though it might be less evident there.
        self.task = self._reference.task if self.gate.loss else bench.task
        self.task_name = self._reference.task_name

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


def _finer(
    calibration: Calibration,
    model: Model,
    plan: Plan,
    samples: Samples,
    passes: Callable[[Plan], bool],
) -> Plan | None:
    """The fastest plan that passes, or `None` if only float does."""
    every = plan_on(calibration, model, probes.EVERY_FORMAT)
    with Judge(replace(model, onnx=rescaled(calibration, model)), samples) as judge:
        noise = measure_noise(judge, every, calibration.adjustments, samples.count)
        noise = {**noise, **measure_tables(judge, every)}
    # The budget overrides formats that the user named earlier, but only to raise precision.
    free = plan.with_choices({name: x._replace(asked=False) for name, x in plan.choices.items()})
    moves = [
        move._replace(choices={name: x._replace(asked=True) for name, x in move.choices.items()})
        for move in search.ranked_moves(free, noise, "for the accuracy budget")
    ]
    found = search.fastest_passing(
        plan, noise, moves, lambda each: 0.0 if passes(each) else math.inf, 1, _MOST_RETURNS
    )
    return None if found.is_float or not passes(found) else found
