"""The float model's outputs, against which every row is scored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from calib import progress
from calib.comparison.classifier import find_classifier
from calib.comparison.samples import Samples
from calib.comparison.scoring import Metric, Scorer, Scores
from calib.data import Batch
from calib.data.spool import Spool
from calib.errors import BackendError, ModelError
from calib.interface.base import Runner


class Reference:
    """Runs the float model once and keeps its outputs in `spool`, on disk.

    Attributes:
        classifier: The output that picks a class for each sample, if one does.
        scores: The float model's own scores.
    """

    def __init__(
        self,
        runner: Runner,
        samples: Samples,
        spool: Spool,
        output_names: Sequence[str],
        metric: Metric | None,
    ) -> None:
        self._samples = samples
        self._spool = spool
        self._names = output_names
        self._metric = metric
        for number, (batch, outputs) in enumerate(self._run(runner, "the FP32 reference"), 1):
            self._check(batch, outputs, number)
            spool.append(Batch(outputs, batch.labels, batch.samples))
        self.classifier = find_classifier(spool, output_names, samples.labelled and metric is None)
        results = ((stored, stored.inputs) for stored in spool)
        if samples.padding.layouts:  # Only the inputs tell which tokens are padding.
            results = ((batch, x.inputs) for batch, x in zip(samples, spool, strict=True))
        try:
            self.scores = self._score(results)
        except BackendError as error:
            raise ModelError(f"the float model cannot be scored: {error}") from error

    @property
    def samples(self) -> int:
        return self._samples.count

    @property
    def has_metric(self) -> bool:
        return self._metric is not None

    @property
    def proven_outputs(self) -> list[str]:
        """The output that the labels show to classify, if there is one."""
        return [self.classifier.name] if self.classifier and self.classifier.proven else []

    def score(self, runner: Runner, name: str) -> Scores:
        """Run another model on the same samples and score it."""
        return self._score(self._run(runner, name))

    def _run(self, runner: Runner, name: str) -> Iterator[tuple[Batch, list[np.ndarray]]]:
        with progress.task(f"Evaluating {name}", total=self._samples.count) as task:
            for batch in self._samples:
                yield batch, self._samples.without_padding(batch, runner(batch.inputs))
                task.advance(batch.samples)

    def _score(self, results: Iterable[tuple[Batch, list[np.ndarray]]]) -> Scores:
        scorer = Scorer(self._names, self.classifier, self._metric, self._samples.padding)
        for (batch, outputs), expected in zip(results, self._spool, strict=True):
            scorer.update(batch, outputs, expected.inputs)
        return scorer.scores()

    def _check(self, batch: Batch, outputs: Sequence[np.ndarray], number: int) -> None:
        if len(outputs) != len(self._names):
            raise BackendError(f"it gave {len(outputs)} outputs for {len(self._names)}")
        for name, output in zip(self._names, outputs, strict=True):
            judged = self._samples.padding.blank(batch, name, output)
            if judged.dtype.kind == "f" and np.isnan(judged).any():
                raise ModelError(
                    f"the float model's output {name!r} holds NaN in batch {number} of the"
                    " evaluation data, so there is nothing to compare with"
                )
