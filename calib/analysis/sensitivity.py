"""`inspect`: each layer's error in INT8, and how much of it reaches the model's output."""

from __future__ import annotations

from typing import Any

from calib.calibration import Calibration
from calib.calibration.planning import choose_backend, plan_for
from calib.comparison.layers.measure import measure
from calib.comparison.layers.records import Sensitivity
from calib.comparison.samples import draw_samples
from calib.graph import ModelSource
from calib.interface.base import Backend
from calib.plan.plan import Plan

DEFAULT_SAMPLES = 16


def inspect(
    model: ModelSource,
    calibration: Calibration,
    data: Any,
    *,
    backend: str | Backend | None = None,
    plan: Plan | None = None,
    scheme: str | None = None,
    target: str | None = None,
    limit: int | None = DEFAULT_SAMPLES,
) -> Sensitivity:
    """Measure what each layer loses in INT8. It costs one float run for each layer and sample.

    Args:
        model: The model that was calibrated.
        calibration: Its calibration. Layers that it excludes are measured too.
        data: Anything that `as_loader` takes. Labels are not needed.
        backend: Whose plan to measure, as for `quantize`. It need not be installed.
        plan: As for `quantize`, and so are `scheme` and `target`.
        limit: The most samples to draw; `None` for all.
    """
    chosen, loaded = choose_backend(backend, plan, target), calibration.onnx_model(model)
    plan = plan_for(calibration, loaded, chosen, scheme, target, plan)
    with draw_samples(data, loaded, calibration, limit) as samples:
        found, _ = measure(loaded, calibration, samples, plan, chosen.label)
    return found
