"""Measuring how much noise each layer adds to the worst output, in each format.

The error at a layer's own output is cheap to find for all layers at once. Finding how much of it
reaches the model's output takes one run per layer, so that is measured for `w8a8` and assumed to
hold for the other formats.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import onnx_ir as ir

from calib import progress
from calib.calibration import probes
from calib.calibration.judge import Judge, Piece, Score
from calib.calibration.text_noise import measure_on_text
from calib.data import Batch
from calib.formats import Encoding
from calib.formats.format import FLOAT, LAYER_FORMATS, UINT8, W8A8
from calib.graph.editing import name_of
from calib.graph.recurrent import as_any_layer
from calib.graph.segments import Segments
from calib.graph.session import Session
from calib.plan.decisions import Choice
from calib.plan.noise import ROUNDED_OUTPUT, SYMMETRIC, Noise, as_noise
from calib.plan.plan import Plan
from calib.plan.sites import result_of
from calib.refine.adjustments import Adjustments
from calib.stats.padding import Padding

_MOST_PIECES = 4
# The budget in single-sample runs: this many per calibration sample, or as many as fit in this many
# multiply-adds (a few seconds), whichever is more.
_RUNS_PER_SAMPLE, _FREE_WORK = 4, 1e11

_Source = tuple[str, str]  # A source of noise: a layer's name, and `w8a8` or `ROUNDED_OUTPUT`.


def measure_noise(judge: Judge, plan: Plan, adjustments: Adjustments, samples: int) -> Noise:
    """Each layer's noise in each format, within a time budget that grows with `samples`.

    `plan` must offer every format, as one made with `probes.EVERY_FORMAT` does.
    """
    floats = judge.floats.onnx
    places = _places(floats, plan)
    runs = max(
        _RUNS_PER_SAMPLE * samples, _FREE_WORK / sum((plan.work or {"": _FREE_WORK}).values())
    )
    if not places or (first := next(iter(judge), None)) is None:
        return {}
    layers = [
        x for x in map(as_any_layer, floats.graph) if x and (x.node.name, W8A8.name) in places
    ]
    if judge.is_language and all(x.node.op_type in ("Gemm", "MatMul") for x in layers):
        return measure_on_text(judge, plan, adjustments, layers)
    affordable = runs / first.samples / len(places)
    pieces = list(islice(judge, min(max(int(affordable), 1), _MOST_PIECES)))
    # If the budget does not allow a run per layer, neighbouring layers are perturbed together, and
    # the noise is divided among them.
    sources, size = list(places), math.ceil(1 / affordable)
    groups = [sources[start : start + size] for start in range(0, len(sources), size)]

    tensors = list(dict.fromkeys(places.values()))
    errors_of = partial(_errors, floats, adjustments, places, pieces, judge.padding(tensors))
    powers: dict[_Source, float] = defaultdict(float)
    variants = dict(_variants(plan))
    measured = variants.pop(W8A8.name)
    for key, variant in variants.items():
        for errors, _ in errors_of(variant):
            for name, error in errors.items():
                powers[name, key] += _power(error)

    scores, signals = [Score(judge) for _ in groups], defaultdict[_Source, float](float)
    with (
        Segments(probes.with_errors_at(floats, tensors), judge.tensors) as run,
        progress.task("Measuring layers", len(pieces) * len(groups)) as task,
    ):
        for piece, (errors, exact) in zip(pieces, errors_of(measured), strict=True):
            run.remember([*piece.inputs, *[probes.NO_ERROR] * len(tensors)])
            for group, score in zip(groups, scores, strict=True):
                added = dict.fromkeys(tensors, probes.NO_ERROR)
                for source in group:
                    (name, key), tensor = source, places[source]
                    is_output = key == ROUNDED_OUTPUT
                    error = _rounding(plan, tensor, exact[tensor]) if is_output else errors[name]
                    added[tensor] = added[tensor] + error
                    powers[source] += _power(error)
                    signals[source] += _power(exact[tensor])
                score.add(piece, run([*piece.inputs, *added.values()]))
                task.advance()
    return _table(groups, scores, powers, signals)


def _table(
    groups: Sequence[Sequence[_Source]],
    scores: Sequence[Score],
    powers: Mapping[_Source, float],
    signals: Mapping[_Source, float],
) -> Noise:
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for group, score in zip(groups, scores, strict=True):
        noise = 0.0 if score.merit_db is None else as_noise(score.merit_db)
        blame = [powers[source] / (signals[source] or math.inf) for source in group]
        for (name, key), share in zip(group, blame, strict=True):
            table[name][key] = noise * share / (sum(blame) or 1)
    for (name, key), power in powers.items():
        gain = table[name][W8A8.name] / (powers[name, W8A8.name] or math.inf)
        table[name].setdefault(key, power * gain)
    return dict(table)


def _places(floats: ir.Model, plan: Plan) -> dict[_Source, str]:
    """The tensor at which each error enters."""
    places = {}
    for layer in filter(None, map(as_any_layer, floats.graph)):
        name = name_of(layer.node)
        if plan.layers[name].kernel:
            places[name, W8A8.name] = name_of(probes.result_of(layer))
            result = result_of(plan.outline.steps[name], ())
            if layer.spatial_axes and result in plan.outline.ranges:
                places[name, ROUNDED_OUTPUT] = result
    return places


def _variants(plan: Plan) -> Iterator[tuple[str, Plan]]:
    layers = [name for name, layer in plan.layers.items() if layer.kernel]
    for format in (name for name in LAYER_FORMATS if name != FLOAT.name):
        yield format, (variant := plan.with_choices(dict.fromkeys(layers, Choice(format, ""))))
        if format == W8A8.name:
            yield SYMMETRIC, replace(variant, scheme="symmetric")


def _errors(
    floats: ir.Model,
    adjustments: Adjustments,
    places: Mapping[_Source, str],
    pieces: Sequence[Piece],
    padding: Padding,
    plan: Plan,
) -> Iterator[tuple[dict[str, np.ndarray], dict[str, np.ndarray]]]:
    """For each piece: each layer's error when it is given exact inputs, and the float tensors."""
    twinned, twins = probes.with_twins(floats, plan, adjustments)
    names = list(dict.fromkeys([*places.values(), *(twin.result for twin in twins.values())]))
    with Session(twinned, names, literal=True) as session:
        for piece in pieces:
            tensors = dict(zip(names, session(piece.inputs), strict=True))
            for name in set(places.values()):  # Padding is blanked, so that it adds no error.
                batch = Batch(piece.inputs, None, piece.samples)
                tensors[name] = padding.blank(batch, name, tensors[name])
            errors = {
                name: _difference(tensors.pop(twin.result), tensors[places[name, W8A8.name]])
                for name, twin in twins.items()
            }
            yield errors, tensors


def _rounding(plan: Plan, tensor: str, exact: np.ndarray) -> np.ndarray:
    encoding = Encoding.covering(UINT8, *plan.outline.ranges[tensor])
    return _difference(
        encoding.restore(encoding.round(np.nan_to_num(exact, posinf=0, neginf=0))), exact
    )


def _difference(rounded: np.ndarray, exact: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        difference = rounded - exact
    return np.where(np.isfinite(difference), difference, 0) if _has_gaps(difference) else difference


def _power(x: np.ndarray) -> float:
    values = x[np.isfinite(x)] if _has_gaps(x) else x.ravel()
    return float(np.einsum("i,i", values, values, dtype=np.float64))


def _has_gaps(x: np.ndarray) -> bool:
    return not np.isfinite(x).all()
