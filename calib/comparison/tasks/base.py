"""The three parts of a task.

A `Task` holds the user's options. Once it has seen the float model's outputs, it makes an
`Examiner`, which knows where the answers are. That makes a `Tally` for each row of the report.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.views import View


@dataclass(frozen=True)
class Criterion:
    """The loss that the gate bounds, and its default limits."""

    figure: str  # The name in `Result.metrics` of the figure that it comes from.
    loss: str  # As the report states it, such as "1 - cosine" or "FP32 mAP - INT8 mAP".
    max_drop: float  # A larger loss passes only if this lies within its 95% interval.
    ceiling: float  # A larger loss fails, however few samples make the interval wide.
    # Whether a large constant in the outputs could hide noise from the loss, as it does from a
    # cosine. The outputs must then have the least centred SQNR too.
    needs_centred_sqnr: bool = False


@dataclass(frozen=True)
class Result:
    """One row's figures. The float model is also scored against itself, and then loses 0."""

    metrics: dict[str, float]  # Finite, by names in snake_case, in the order of the table.
    drop: float | None  # The criterion's loss: more is worse. `None` fails the row.
    drop_interval: list[float] | None  # 95%, paired: both models saw the same samples.
    accuracy: float | None = None  # With labels, the criterion's figure.
    details: dict[str, Any] = field(default_factory=dict)  # Further fields of the `Row`.


class Tally(Protocol):
    """Gathers one row's figures. It keeps sums or a few numbers for each sample, never outputs."""

    def update(self, step: Step) -> np.ndarray:
        """Add a batch, and return the harm to each of its samples: 0 for none, more for worse.

        Outputs that cannot be read raise a `BackendError`, which fails this row alone.
        """

    def result(self) -> Result: ...


class Examiner(Protocol):
    """A task, fitted to one model and its data."""

    @property
    def criterion(self) -> Criterion: ...

    @property
    def outputs(self) -> Sequence[str]:
        """Those that the criterion judges. Any other must have the least SQNR."""

    def tally(self) -> Tally: ...

    def view(self, step: Step, sample: int) -> View:
        """What both models say of the batch's sample at this position."""


class Task(ABC):
    """A way to judge a model. `calib.task` makes one with options, to give as `task=`.

    Subclasses are frozen dataclasses whose fields are the options, each with a default.
    """

    name: ClassVar[str]

    @abstractmethod
    def is_evident(self, run: FloatRun) -> bool:
        """Whether the model, its outputs or the labels leave no doubt that this is the task."""

    @abstractmethod
    def fit(self, run: FloatRun) -> Examiner:
        """Find the answers among the outputs, or raise `run.misfit(...)`."""

    def ignores(self, output: str) -> bool:
        """Whether nothing of this output is measured, as of a decoder's key-value cache."""
        return False
