"""From a bad layer's trials to the cause of its error, and to the option that mends it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from calib.calibration import Calibration
from calib.comparison.layers.records import (
    BAD_SQNR_DB,
    BY_CHANNEL,
    BY_TOKEN,
    FLOAT_INPUT,
    UNCLIPPED,
    Cause,
    LayerSensitivity,
)
from calib.comparison.layers.tally import Tally
from calib.comparison.layers.trials import Trials
from calib.comparison.records import EXACT_SQNR_DB
from calib.formats.format import FLOAT, INT8_WEIGHTS, W8, W8A8_DYNAMIC, W8A16
from calib.graph.editing import made_by, name_of, operator
from calib.graph.rules import Layer, as_layer
from calib.plan.decisions import obstacle_to
from calib.plan.plan import Plan
from calib.stats import Histogram, TensorStatistics

_CLEAR_DB = 3.0  # Half of the noise. A smaller difference between two trials decides nothing.
_NEARLY_GOOD_DB = BAD_SQNR_DB - _CLEAR_DB
_BEARABLE_DB = 21.0  # Where no format does better, one that leaves this much still beats float.
_MAGNIFIED_DB = 10.0
_MAGNIFIERS = {"Log", "Exp", "Reciprocal", "Tan"}  # Each has a slope without bound.
_POINTS = 96  # Of a picture.
# The formats from the fastest to the finest, each with the trial that shows what it gives.
_FORMATS = {W8A8_DYNAMIC.name: BY_TOKEN, W8A16.name: FLOAT_INPUT, W8.name: FLOAT_INPUT}

_quoted = partial(json.dumps, ensure_ascii=False)


def diagnosed(
    record: LayerSensitivity, tally: Tally, trials: Trials, plan: Plan, calibration: Calibration
) -> LayerSensitivity:
    """The record of a bad layer, with its cause, its remedy and what to draw."""
    before, own = record.output_sqnr_db or 0.0, record.sqnr_db or 0.0
    after = {name: effect.value or 0.0 for name, effect in trials.effects.items()}
    magnifier = _magnifier(tally.layer)
    cause = _cause(before, own, after, magnifier is not None)
    if cause == "clipping" and _has_room_to_spare(tally):
        cause = "range"
    profile, marks = _picture(cause, tally, trials)
    return replace(
        record,
        cause=cause,
        explanation=_explanation(cause, tally.layer, magnifier, own, before),
        remedy=_remedy(cause, record.name, tally, before, after, plan, calibration),
        trials_sqnr_db=after,
        profile=[float(f"{value:.4g}") for value in profile],
        profile_marks=[float(mark) for mark in marks],
    )


def _cause(before: float, own: float, after: Mapping[str, float], has_magnifier: bool) -> Cause:
    is_magnified = own - before >= _MAGNIFIED_DB
    best = max(after[BY_CHANNEL], after[BY_TOKEN])
    # The finer scales clip nothing either, so they get the credit only for what they add to that.
    if after[UNCLIPPED] >= max(before + _CLEAR_DB, min(best - _CLEAR_DB, BAD_SQNR_DB)):
        return "clipping"
    if is_magnified and has_magnifier:
        return "magnified"
    if best >= before + 2 * _CLEAR_DB:
        return "channels" if after[BY_CHANNEL] > after[BY_TOKEN] else "tokens"
    if is_magnified and own >= BAD_SQNR_DB:
        return "magnified"
    return "weights" if after[FLOAT_INPUT] < before + _CLEAR_DB else "rounding"


def _has_room_to_spare(tally: Tally) -> bool:
    """Then a range that fits the values gains by its finer step, and not by what it lets in."""
    assert tally.encoding is not None
    low, high = tally.encoding.limits
    return not tally.clipped or 2 * (tally.highs.max() - tally.lows.min()) < high - low


def _explanation(
    cause: Cause, layer: Layer, magnifier: str | None, own: float, before: float
) -> str:
    how_much = f"by {own - before:.0f} dB" if before > -EXACT_SQNR_DB else "to infinity or NaN"
    return {
        "clipping": "its input is clipped",
        "channels": "channels of unequal size share one scale",
        "tokens": f"outlier {'samples' if layer.spatial_axes else 'tokens'} set the scale for all",
        "weights": "its weights do not fit 8 bits",
        "magnified": f"{magnifier or 'the model'} downstream magnifies its error {how_much}",
        "range": "its input's range is far wider than these samples need",
        "rounding": "its input needs more than 8 bits",
    }[cause]


def _magnifier(layer: Layer) -> str | None:
    """The nearest operator that can magnify an error, between this layer and the next."""
    reached = list(layer.output.consumers())
    for node in reached:  # The list grows as it is read.
        divisor = node.inputs[1] if operator(node) == "Div" else None
        # A norm divides too, but by the size of many values together, which is seldom small.
        divides = (
            divisor
            and divisor.producer() in (layer.node, *reached)
            and not made_by(divisor, "Sqrt", "ReduceL2", "ReduceSum")
        )
        if divides or operator(node) in _MAGNIFIERS:
            return f"the {node.op_type} {name_of(node)!r}"
        if not as_layer(node) and operator(node) not in ("Shape", "Size"):
            reached += [each for each in node.successors() if each not in reached]
    return None


def _remedy(
    cause: Cause,
    name: str,
    tally: Tally,
    before: float,
    after: Mapping[str, float],
    plan: Plan,
    calibration: Calibration,
) -> str:
    """An argument of `calibrate`: the fastest that the backend has and that does enough."""
    is_overridden = name_of(tally.layer.input) in calibration.overridden
    has_wrong_range = cause == "clipping" or (cause == "range" and is_overridden)
    if has_wrong_range and (tensor := _measured_input(tally, calibration)):
        return f'overrides={{{_quoted(tensor)}: "min-max"}}'
    is_near = before >= _NEARLY_GOOD_DB  # Better rounding of the weights gains a few dB.
    if cause == "weights" and is_near and "compensated-rounding" not in calibration.refinements:
        return 'refine="best"'
    able = {
        format: after[trial]
        for format, trial in _FORMATS.items()
        # 16 bits make the steps finer, and the range no wider.
        if not obstacle_to(plan.outline, name, format, {})
        and (cause, format) != ("clipping", W8A16.name)
    }
    enough = _NEARLY_GOOD_DB if max(able.values(), default=0) >= _NEARLY_GOOD_DB else _BEARABLE_DB
    good = (format for format, db in able.items() if db >= max(enough, before + _CLEAR_DB))
    return f"formats={{{_quoted(name)}: {_quoted(next(good, FLOAT.name))}}}"


def _measured_input(tally: Tally, calibration: Calibration) -> str | None:
    """The input by the name that the user's model has, if the calibration saw values this large."""
    value = tally.layer.input
    source = calibration.statistics.get(name_of(value), TensorStatistics())
    low, high = calibration.extremes.get(name_of(value), (source.low, source.high))
    slack = 0.1 * (high - low)
    if tally.lows.min() < min(low, 0) - slack or tally.highs.max() > max(high, 0) + slack:
        return None
    if value.name not in calibration.statistics and (smoothing := value.producer()):
        return name_of(smoothing.inputs[0] or value)
    return name_of(value)


def _picture(cause: Cause, tally: Tally, trials: Trials) -> tuple[np.ndarray, list[float]]:
    """Sizes from the largest to the smallest, and the levels to hold them against."""
    assert tally.encoding is not None
    step = [tally.encoding.scale]
    if cause == "channels":
        return _descending(Histogram.of(np.maximum(-tally.lows, tally.highs))), step
    if cause == "tokens":
        return _descending(trials.token_peaks), step
    if cause == "weights":
        steps = tally.layer.encoding(INT8_WEIGHTS).in_steps(tally.layer.weights)
        return _descending(Histogram.of(np.abs(steps, dtype=np.float32))), [1.0]
    if cause == "magnified":
        return _descending(trials.results), [math.sqrt(tally.own.noise / tally.own.values)]
    return _descending(tally.histogram), list(tally.encoding.limits)


def _descending(histogram: Histogram) -> np.ndarray:
    """Evenly spaced quantiles, from the maximum to the minimum."""
    lower, upper, counts = histogram.bins()
    ranks = np.linspace(counts.sum(), 1, min(_POINTS, round(counts.sum())))
    return ((lower + upper) / 2)[np.searchsorted(np.cumsum(counts), ranks)]
