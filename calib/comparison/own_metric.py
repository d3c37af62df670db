"""A user's metric: a function of all the outputs at once."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from calib.comparison.tasks import Step
from calib.errors import BackendError, OptionError

Metric = Callable[..., float | Mapping[str, float]]

_FLOAT_OUTPUTS = "float_outputs"  # The parameter by which a metric asks for them.


class OwnMetric:
    """Keeps one row's outputs until the metric is called."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._parameters: list[str] = []
        with suppress(ValueError, TypeError):  # A function written in C may have no signature.
            self._parameters = list(inspect.signature(metric).parameters)
        self._outputs: list[list[np.ndarray]] = []
        self._float_outputs: list[list[np.ndarray]] = []
        self._labels: list[np.ndarray] = []

    def update(self, step: Step) -> None:
        self._outputs.append(step.outputs)
        if _FLOAT_OUTPUTS in self._parameters:
            self._float_outputs.append(step.reference)
        if step.batch.labels is not None:
            self._labels.append(step.batch.labels)

    def figures(self) -> dict[str, float]:
        """By name. The first is the one that is gated."""
        result = self._call()
        if not isinstance(result, Mapping):
            name = getattr(self._metric, "__name__", "")
            result = {name if name.isidentifier() else "metric": result}
        if not result:
            raise OptionError("the metric returned an empty dict; its first figure is to be gated")
        return {str(name): _as_number(value) for name, value in result.items()}

    def _call(self) -> Any:
        outputs = _by_output(self._outputs)
        labels = _join(self._labels) if self._labels else None
        if _FLOAT_OUTPUTS not in self._parameters:
            return self._metric(outputs, labels)
        named = {_FLOAT_OUTPUTS: _by_output(self._float_outputs)}
        if self._parameters.index(_FLOAT_OUTPUTS) > 1:
            return self._metric(outputs, labels, **named)
        if "labels" in self._parameters:
            return self._metric(outputs, labels=labels, **named)
        return self._metric(outputs, **named)


def _as_number(result: Any) -> float:
    try:
        value = float(result)
    except (TypeError, ValueError):
        raise OptionError(
            f"the metric must return one number or a dict of them, not a {type(result).__name__}"
        ) from None
    if not math.isfinite(value):
        raise BackendError(f"the metric gave {value} for its outputs")
    return value


def _by_output(batches: Sequence[list[np.ndarray]]) -> list[np.ndarray | list[np.ndarray]]:
    return [_join(output) for output in zip(*batches, strict=True)]


def _join(batches: Sequence[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """One array of all samples, or the list of batches where their shapes do not allow that."""
    if len({batch.shape[1:] for batch in batches}) > 1:
        return list(batches)
    return np.concatenate([np.atleast_1d(batch) for batch in batches])
