"""A classifier with one score for each sample, which tells two classes apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calib.comparison.tasks.steps import FloatRun, Step


def two_class_reader(run: FloatRun) -> Callable[[Step], Step] | None:
    """What gives the first such output a score for both classes; `None` if there is none."""
    outputs, samples = run.first.reference, run.first.batch.samples
    singles = [at for at, x in enumerate(outputs) if x.dtype.kind == "f" and x.size == samples]
    if not singles:
        return None
    position = singles[0]
    is_probability = all((abs(step.reference[position] - 0.5) <= 0.5).all() for step in run)

    def with_both(outputs: list[np.ndarray]) -> list[np.ndarray]:
        score = outputs[position].reshape(-1, 1)
        # Opposite logits never sum to 1, so they are not mistaken for probabilities.
        both = (
            [1 - score.clip(0, 1), score.clip(0, 1)] if is_probability else [-score / 2, score / 2]
        )
        return [np.hstack(both) if at == position else x for at, x in enumerate(outputs)]

    return lambda step: replace(
        step, outputs=with_both(step.outputs), reference=with_both(step.reference)
    )
