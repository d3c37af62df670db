"""A trial as a flat record of plain values. What was not measured is `None`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import calib
from calib.comparison.own_metric import Metric
from calib.interface.base import Backend
from calib.sweeps.dispatch import Failure
from calib.sweeps.grid import Trial
from calib.sweeps.identity import behaviour
from calib.sweeps.jobs import Options
from calib.sweeps.subjects import Subject
from calib.sweeps.summary import AXES, Record

_OUTCOME = (
    *("status", "reason", "accuracy", "reference_accuracy", "top5", "drop", "agreement", "sqnr_db"),
    *("fps", "latency_ms", "latency_p95_ms", "integer_share", "size_bytes", "metric"),
    *("accuracy_interval", "drop_interval", "fps_interval"),
    *("passed", "estimated_drop", "task", "metrics"),
    *("scheme", "threads", "batch_size", "ranges_digest", "host", "worker", "cpu", "versions"),
)


def settings(trial: Trial, subject: Subject, options: Options) -> Record:
    """What the trial's record says of how it was run."""
    drawn, goal = subject.draws[trial.draw], trial.goal
    chosen = {
        "model": trial.model,
        "calibrator": trial.method.name,
        "samples": drawn.samples,
        "seed": trial.draw.seed,
        "refine": trial.recovery.name,
        "formats": trial.formats,
        "scheme": trial.scheme,
        "backend": trial.backend.label,
        "method": repr(trial.method.calibrator),
        "passes": list(map(repr, trial.recovery.passes)),
        "backend_options": {"name": trial.backend.name, **trial.backend.options},
        "min_sqnr_db": goal and goal.floor_db,
        "exclude": options.exclude,
        "target": options.target,
        "use_labels": options.use_labels,
        "timed": options.timed,
        "threads": options.threads,
        "batch_size": options.batch_size,
        "task": options.task and options.task.name,
        "metric_function": _identity(options.metric),
        "evaluation_samples": subject.evaluation.samples,
        "model_fingerprint": subject.model.fingerprint,
        "calibration_digest": drawn.digest,
        "evaluation_digest": subject.evaluation.digest,
        "calib_version": calib.__version__,
    }
    return json.loads(json.dumps(chosen, default=str))  # As it will be once stored.


def keys(
    chosen: Mapping[Trial, Record], subjects: Mapping[str, Subject], options: Options
) -> dict[Trial, Record]:
    """Each trial's key in the store: all that decides its result, except the machine."""
    metric, installed = behaviour(options.metric, options.task), cache(_installation)
    code = cache(lambda method, recovery: behaviour(method.calibrator, recovery.passes))
    return {
        trial: {
            **record,
            "graph": subjects[trial.model].model.digest,
            "code": [code(trial.method, trial.recovery), metric],
            "installed": installed(trial.backend),
        }
        for trial, record in chosen.items()
    }


def completed(chosen: Record, outcome: Mapping[str, Any] | Failure) -> Record:
    """The full record: the varied settings, then the results, then the other settings."""
    if isinstance(outcome, Failure):
        outcome = {"status": "failed", "reason": outcome.reason, **outcome.whereabouts}
    results = {name: outcome.get(name, chosen.get(name)) for name in _OUTCOME}
    return dict.fromkeys([*AXES, *results]) | chosen | results


def _installation(backend: Backend) -> dict[str, str] | None:
    """The backend's versions here, or `None` if it cannot run here."""
    with suppress(Exception):  # The trial will give the reason.
        backend.require()
        return backend.versions()
    return None


def _identity(metric: Metric | None) -> str | None:
    """The function's name, and for a `functools.partial` its arguments too."""
    if metric is None:
        return None
    if isinstance(metric, partial):
        return f"{_identity(metric.func)}{(metric.args, metric.keywords)!r}"
    named: Any = metric if hasattr(metric, "__qualname__") else type(metric)
    return f"{named.__module__}:{named.__qualname__}"
