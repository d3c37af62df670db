"""Measuring the noise that each dense layer of a language model adds, on one short text.

There are too many layers for a run each. So layers with the same role in neighbouring blocks get
their `w8a8-dynamic` errors together, and the resulting noise is divided among them.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calib import progress
from calib.calibration import probes
from calib.calibration.judge import Judge, Piece, Score
from calib.data import Batch
from calib.formats import Encoding, Stored
from calib.formats.format import INT8_WEIGHTS, W8, W8A8, W8A8_DYNAMIC
from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.graph.session import Session
from calib.plan.decisions import Choice
from calib.plan.noise import SYMMETRIC, Noise, as_noise
from calib.plan.plan import Plan
from calib.refine.adjustments import Adjustments

_USUAL_TOKENS = 32
_MOST_RUNS, _MOST_WORK = 32, 3e11  # The budget, in runs and in multiply-adds.
_COMPARED_OUTPUTS = 256  # Output channels. This many are enough to compare two formats' errors.
_MEASURED = W8A8_DYNAMIC.name


class _Errors(NamedTuple):
    """One layer's quantization errors, when it is given exact inputs."""

    measured: np.ndarray
    shares: dict[str, float]  # By format: error power over signal power, averaged over tokens.


def measure_on_text(
    judge: Judge, plan: Plan, adjustments: Adjustments, layers: Sequence[Layer]
) -> Noise:
    piece = min(judge, key=lambda x: abs(math.log(max(judge.tokens_in(x), 1) / _USUAL_TOKENS)))
    errors = _errors(judge, piece, plan, adjustments, layers)
    work = sum(layer.tensor.size for layer in layers) * max(judge.tokens_in(piece), 1)
    groups = _groups(layers, min(_MOST_WORK / work, _MOST_RUNS))
    results = [name_of(probes.result_of(layer)) for layer in layers]
    noise: dict[str, dict[str, float]] = {}
    with (
        Session(probes.with_errors_at(judge.floats.onnx, results), judge.tensors) as run,
        progress.task("Measuring layers", len(groups)) as task,
    ):
        for group in groups:
            added = [x.measured if name in group else probes.NO_ERROR for name, x in errors.items()]
            score = Score(judge)
            score.add(piece, run([*piece.inputs, *added]))
            found = 0.0 if score.merit_db is None else as_noise(score.merit_db)
            gain = found / (sum(errors[name].shares[_MEASURED] for name in group) or math.inf)
            for name in group:
                noise[name] = {key: gain * share for key, share in errors[name].shares.items()}
            task.advance()
    return noise


def _groups(layers: Sequence[Layer], runs: float) -> list[list[str]]:
    """Group the layers that have the same shape, and the same name apart from its digits."""
    parts: dict[object, list[str]] = {}
    for layer in layers:
        name = name_of(layer.node)
        parts.setdefault((layer.shape, re.sub(r"\d+", "", name)), []).append(name)
    size = math.ceil(len(layers) / runs)
    return [names[at : at + size] for names in parts.values() for at in range(0, len(names), size)]


def _errors(
    judge: Judge, piece: Piece, plan: Plan, adjustments: Adjustments, layers: Sequence[Layer]
) -> dict[str, _Errors]:
    inputs = list(dict.fromkeys(name_of(layer.input) for layer in layers))
    padding, batch = judge.padding(inputs), Batch(piece.inputs, None, piece.samples)
    with Session(judge.floats.onnx, inputs) as session:
        tensors = dict(zip(inputs, session(piece.inputs), strict=True))
    static = plan.with_choices({name_of(x.node): Choice(W8A8.name, "") for x in layers})
    variants = {
        _MEASURED: plan.with_choices(
            {name_of(x.node): Choice(_MEASURED, "") for x in layers}
        ).layers,
        W8A8.name: static.layers,
        SYMMETRIC: replace(static, scheme="symmetric").layers,
    }
    errors = {}
    for layer in layers:
        name, x = name_of(layer.node), tensors[name_of(layer.input)]
        x = np.nan_to_num(padding.blank(batch, name_of(layer.input), x), posinf=0, neginf=0)
        rounded = {key: _rounded(x, each[name].input) for key, each in variants.items()}
        rounding = adjustments.rounded(INT8_WEIGHTS).get(name)
        stored = rounding.stored(layer, INT8_WEIGHTS) if rounding else None
        errors[name] = _errors_of(layer, stored, x, rounded | {W8.name: x})
    return errors


def _rounded(x: np.ndarray, encoding: Encoding | None) -> np.ndarray:
    if encoding is None:
        return x
    peaks = np.abs(x).max(axis=-1, keepdims=True) if encoding.format.dynamic else np.float32(1)
    return encoding.restore(encoding.round(x / np.where(peaks > 0, peaks, 1))) * peaks


def _errors_of(
    layer: Layer, stored: Stored | None, x: np.ndarray, inputs: Mapping[str, np.ndarray]
) -> _Errors:
    exact = layer.weights
    encoding, integers = stored or Stored.nearest(layer.encoding(INT8_WEIGHTS), exact)
    weights = encoding.restore(integers)
    exact, weights = (exact, weights) if layer.channel_axis else (exact.T, weights.T)
    wanted, some = x @ exact, slice(None, None, -(-layer.channels // _COMPARED_OUTPUTS))
    power, columns = np.square(wanted[..., some]).sum(axis=-1), weights[:, some].copy()
    shares = {}
    for key, each in inputs.items():
        lost = np.square(each @ columns - wanted[..., some]).sum(axis=-1)
        shares[key] = float(np.mean(lost / np.where(power > 0, power, np.inf)))
    for key in (W8A8.name, SYMMETRIC):  # A fixed range may suit this text, but not the next.
        shares[key] = max(shares[key], shares[_MEASURED])
    return _Errors(inputs[_MEASURED] @ weights - wanted, shares)
