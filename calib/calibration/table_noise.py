"""Measuring what each embedding table adds to the worst output, in 8 bits and in 4."""

from itertools import islice, product

import numpy as np

from calib.calibration import probes
from calib.calibration.judge import Judge, Score
from calib.formats import Encoding, Format
from calib.formats.format import W4, W8
from calib.graph.session import Session
from calib.plan.noise import Noise, as_noise
from calib.plan.plan import Plan

_MOST_PIECES = 2


def measure_tables(judge: Judge, plan: Plan) -> Noise:
    """Each table's noise in each format.

    Every row has its own scales, so only the rows that are looked up need quantizing.
    """
    names = [name for name, table in plan.outline.tables.items() if not table.flaw]
    pieces = list(islice(judge, _MOST_PIECES)) if names else []
    if not pieces:
        return {}
    floats, tensors = judge.floats.onnx, [plan.outline.steps[name].output for name in names]
    with Session(floats, tensors) as look_up:
        rows = [look_up(piece.inputs) for piece in pieces]
    noise: dict[str, dict[str, float]] = {name: {} for name in names}
    with Session(probes.with_errors_at(floats, tensors), judge.tensors) as run:
        for (index, name), format in product(enumerate(names), (W8, W4)):
            score, errors = Score(judge), [probes.NO_ERROR] * len(names)
            for piece, exact in zip(pieces, rows, strict=True):
                errors[index] = _error(exact[index], format.weights)
                score.add(piece, run([*piece.inputs, *errors]))
            noise[name][format.name] = 0.0 if score.merit_db is None else as_noise(score.merit_db)
    return noise


def _error(looked_up: np.ndarray, format: Format | None) -> np.ndarray:
    if format is None or not looked_up.size:
        return probes.NO_ERROR
    rows = looked_up.reshape(-1, looked_up.shape[-1])
    encoding = Encoding.of_weights(format, rows, 0)
    return (encoding.restore(encoding.round(rows)) - rows).reshape(looked_up.shape)
