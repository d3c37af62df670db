"""Keeping the few samples that a row harmed most."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from calib.comparison.tasks.base import Examiner
from calib.comparison.tasks.steps import Step
from calib.comparison.tasks.views import View


@dataclass(frozen=True)
class Case:
    """One harmed sample."""

    index: int  # Its place in the evaluation data, from 0.
    harm: float
    inputs: list[np.ndarray]  # Without the batch's axis, in those that have it first.
    view: View


class Worst:
    """Holds up to `count` cases, the worst first. A sample that came to no harm is no case."""

    def __init__(self, examiner: Examiner, count: int) -> None:
        self._examiner, self._count = examiner, count
        self.cases: list[Case] = []

    def update(self, step: Step, harms: np.ndarray) -> None:
        for sample in np.argsort(-harms, kind="stable")[: self._count].tolist():
            if not harms[sample] > (self.cases[-1].harm if len(self.cases) == self._count else 0):
                return
            inputs = [
                np.array(x[sample]) if x.ndim and len(x) >= step.batch.samples else x
                for x in step.batch.inputs
            ]
            view = self._examiner.view(step, sample)
            self.cases.append(Case(step.start + sample, float(harms[sample]), inputs, view))
            self.cases = sorted(self.cases, key=lambda case: -case.harm)[: self._count]
