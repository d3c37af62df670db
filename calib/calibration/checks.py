"""Warnings about a model or data that calibrate, but probably not as meant."""

import warnings
from collections.abc import Mapping

import numpy as np

from calib.data import Recording
from calib.data.rebatch import first_samples, fit_batch
from calib.errors import CalibWarning, ModelError
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.rules import Role, as_layer, role
from calib.graph.session import Session
from calib.stats import TensorStatistics

_TOLERANCE = 0.02  # Of the output's norm; float16 alone is off by some thousandths.


def warn_if_normalising_changed_outputs(model: Model, recording: Recording) -> None:
    """Run the source and the normalised model on the first batch's first piece."""
    batches = first_samples(recording, 1, model.inputs) if recording.batched else iter(recording)
    inputs = next(fit_batch(next(batches), model.inputs)).inputs
    outputs = []
    for graph in (model.source, model.onnx):
        try:
            with Session(graph, list(map(name_of, graph.graph.outputs)), optimise=False) as session:
                outputs.append(session(inputs))
        except ModelError:
            return  # Some sources only run once normalised; other failures are reported later.
    for spec, before, after in zip(model.outputs, *outputs, strict=True):
        if before.dtype.kind == "f" and not _close(before, after):
            _warn(
                f"output {spec.name!r} changed when the model was normalised; unless the model "
                "draws random numbers, export it again with constants folded"
            )


def warn_of_dead_tensors(model: Model, statistics: Mapping[str, TensorStatistics]) -> None:
    """Masks and the like are often all zero; what enters or leaves a layer should not be."""
    watched = [layer.input for layer in map(as_layer, model.onnx.graph) if layer]
    watched += [node.outputs[0] for node in model.onnx.graph if role(node) in _COMPUTING]
    dead = [
        name
        for name in dict.fromkeys(map(name_of, watched))
        if name in statistics and statistics[name].low == statistics[name].high == 0
    ]
    if dead:
        more = f" and {len(dead) - 3} more" if dead[3:] else ""
        _warn(
            f"tensor {', '.join(map(repr, dead[:3]))}{more} was zero on all calibration data, "
            "so its scale is a guess"
        )


_COMPUTING = (Role.LAYER, Role.CLAMP)


def _close(before: np.ndarray, after: np.ndarray) -> bool:
    if before.shape != after.shape:
        return False
    finite = np.isfinite(before) & np.isfinite(after)
    wanted, got = before[finite].astype(np.float64), after[finite].astype(np.float64)
    return bool(np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted) + 1e-6)


def _warn(message: str) -> None:
    warnings.warn(message, CalibWarning, stacklevel=4)
