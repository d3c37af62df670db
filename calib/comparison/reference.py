"""The float model's outputs, against which every row is scored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calib import progress
from calib.comparison.own_metric import Metric
from calib.comparison.samples import Samples
from calib.comparison.scoring import Scorer, Scores
from calib.comparison.tasks import Examiner, FloatRun, Step, Task
from calib.comparison.tasks.lookup import choose
from calib.data import Batch
from calib.data.spool import GIB, Spool
from calib.errors import BackendError, ModelError
from calib.huggingface.card import Card
from calib.interface.base import Runner

# Is shown each batch of a row. With a task, it also gets each sample's harm and the examiner.
Watch = Callable[[Step, np.ndarray | None, Examiner | None], None]

_MOST_SPOOLED = 2 * GIB  # A language model's logits take some 200 kB a token.


class Reference:
    """Runs the float model once and keeps its outputs in `spool`, on disk.

    If they are too many, and `can_rerun` allows, the rest are computed again when they are needed.

    Attributes:
        task: The one that was given, or is evident.
        examiner: The task, fitted to the model.
        reruns: Whether `runner` is still in use.
        scores: The float model's own scores.
    """

    def __init__(
        self,
        runner: Runner,
        samples: Samples,
        spool: Spool,
        output_names: Sequence[str],
        metric: Metric | None,
        task: Task | None = None,
        card: Card | None = None,
        can_rerun: bool = False,
    ) -> None:
        self._runner, self._samples, self._spool = runner, samples, spool
        self._names, self._metric, self._given = output_names, metric, task
        self.reruns = self._spool_outputs(can_rerun)
        # Labels that come with a metric may be of any kind, so no task is guessed from them.
        labelled = samples.labelled and (metric is None or task is not None)
        run = FloatRun(self._steps, output_names, samples.count, labelled, samples.specs, card)
        self.task, self.examiner, self._ignores_labels = choose(task, run, metric is not None)
        try:
            self.scores = self._score(run)
        except BackendError as error:
            raise ModelError(f"the float model cannot be scored: {error}") from error

    @property
    def samples(self) -> int:
        return self._samples.count

    @property
    def has_metric(self) -> bool:
        return self._metric is not None

    @property
    def task_name(self) -> str | None:
        return self.task.name if self.task else None

    @property
    def facts(self) -> dict[str, Any]:
        """What a report's `Setup` says of how accuracy was measured."""
        choice = "given" if self._given else "evident" if self.task else "not evident"
        return {
            "metric": None if self.scores.accuracy is None else self._accuracy_name(),
            "reference_accuracy": self.scores.accuracy,
            "task": self.task_name,
            "task_choice": None if self.has_metric and not self.task else choice,
        }

    def score(self, runner: Runner, name: str, watch: Watch | None = None) -> Scores:
        """Run another model on the same samples and score it."""
        with progress.task(f"Evaluating {name}", total=self.samples) as task:

            def steps() -> Iterator[Step]:
                for step in self._steps():
                    yield replace(step, outputs=self._outputs(runner, step.batch))
                    task.advance(step.batch.samples)

            return self._score(steps(), watch)

    def _accuracy_name(self) -> str:
        if self.has_metric or self.examiner is None:
            return next(iter(self.scores.metrics))
        return "top-1" if self.task_name == "classification" else self.examiner.criterion.figure

    def _spool_outputs(self, can_rerun: bool) -> bool:
        """Whether some were left out."""
        size = 0
        with progress.task("Evaluating the FP32 reference", total=self.samples) as task:
            for number, batch in enumerate(self._samples, 1):
                if can_rerun and size > _MOST_SPOOLED:
                    return True
                outputs = self._checked_outputs(batch, number)
                self._spool.append(Batch(outputs, None, batch.samples))
                size += sum(output.nbytes for output in outputs)
                task.advance(batch.samples)
        return False

    def _steps(self) -> Iterator[Step]:
        """The float model beside itself."""
        spooled, start = iter(self._spool), 0
        for number, batch in enumerate(self._samples, 1):
            stored = next(spooled, None)
            outputs = stored.inputs if stored else self._checked_outputs(batch, number)
            yield Step(batch, outputs, outputs, self._names, start, self._samples.padding)
            start += batch.samples

    def _outputs(self, runner: Runner, batch: Batch) -> list[np.ndarray]:
        return self._samples.without_padding(batch, runner(batch.inputs))

    def _score(self, steps: Iterable[Step], watch: Watch | None = None) -> Scores:
        named = enumerate(self._names)
        measured = {at: name for at, name in named if not (self.task and self.task.ignores(name))}
        scorer = Scorer(measured, self.examiner, self._metric)
        for step in map(Step.without_labels, steps) if self._ignores_labels else steps:
            harms = scorer.update(step)
            if watch:
                watch(step, harms, self.examiner)
        return scorer.scores()

    def _checked_outputs(self, batch: Batch, number: int) -> list[np.ndarray]:
        outputs = self._outputs(self._runner, batch)
        if len(outputs) != len(self._names):
            raise BackendError(f"it gave {len(outputs)} outputs for {len(self._names)}")
        for name, output in zip(self._names, outputs, strict=True):
            judged = self._samples.padding.blank(batch, name, output)
            if judged.dtype.kind == "f" and np.isnan(judged).any():
                raise ModelError(
                    f"the float model's output {name!r} holds NaN in batch {number} of the"
                    " evaluation data, so there is nothing to compare with"
                )
        return outputs
