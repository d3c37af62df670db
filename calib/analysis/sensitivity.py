"""`inspect`: each layer's error in INT8, and how much of it reaches the model's output."""

from __future__ import annotations

from typing import Any

from calib.calibration import Calibration
from calib.calibration.native import NativeModel
from calib.comparison.layers.measure import measure
from calib.comparison.layers.records import Sensitivity
from calib.comparison.samples import draw_samples
from calib.errors import OptionError
from calib.graph import Model, ModelSource
from calib.interface import lookup
from calib.interface.base import Backend
from calib.interface.lookup import check_target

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
    chosen, loaded = lookup.backend(backend), onnx_model(model, calibration)
    check_target([chosen], target)
    with draw_samples(data, loaded, calibration, limit) as samples:
        found, _ = measure(loaded, calibration, samples, chosen, scheme, target)
    return found


def onnx_model(source: ModelSource, calibration: Calibration) -> Model:
    model = calibration.model_for(source)
    if isinstance(model, NativeModel):
        raise OptionError(f"inspect and tune need an ONNX graph; {model.name} has none")
    return model
