"""Classification: one class for each sample."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from calib.comparison.answers import Answers
from calib.comparison.classifier import Classifier, find_classifier, true_classes
from calib.comparison.gate import ESTIMATE
from calib.comparison.tasks.base import Criterion, Task
from calib.comparison.tasks.binary import two_class_reader
from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.views import Answer, View
from calib.errors import DataError

MAX_DROP = 0.01
_CLASSES_SHOWN = 3


@dataclass(frozen=True)
class Classification(Task):
    """Agreement with the float model; with labels, top-1 and top-5."""

    name = "classification"

    def is_evident(self, run: FloatRun) -> bool:
        examiner = self.find(run)
        return examiner is not None and examiner.is_evident

    def fit(self, run: FloatRun) -> ClassExaminer:
        if examiner := self.find(run):
            return examiner
        read = two_class_reader(run)
        if read and (examiner := self.find(replace(run, steps=lambda: map(read, run)))):
            return replace(examiner, read=read)
        raise run.misfit(self.name, "an output with one score, or a row of them, for each sample")

    def find(self, run: FloatRun) -> ClassExaminer | None:
        """`None` if no output can be a classifier's. Labels that fit none of them are refused."""
        results = (replace(step.batch, inputs=step.reference) for step in run)
        try:
            classifier = find_classifier(results, run.names, run.labelled)
        except DataError as error:
            raise DataError(f"{error}. {run.shapes}") from None
        names = getattr(run.card.config, "id2label", None) if run.card else None
        return ClassExaminer(classifier, run.labelled, names or {}) if classifier else None


@dataclass(frozen=True)
class ClassExaminer:
    classifier: Classifier
    labelled: bool
    class_names: Mapping[int, str] = field(default_factory=dict)
    read: Callable[[Step], Step] | None = None  # Gives the output a score for each class.

    @property
    def is_evident(self) -> bool:
        """An embedding has the shape of class scores, but none of its values stands out."""
        return self.labelled or self.classifier.decisive

    @property
    def criterion(self) -> Criterion:
        """It needs no ceiling: a drop that sampling error is to excuse must come with the SQNR."""
        figure = "accuracy" if self.labelled else ESTIMATE
        return Criterion(figure, f"drop in {figure}", MAX_DROP, ceiling=1.0)

    @property
    def outputs(self) -> list[str]:
        """Top-1 alone judges the output only if the labels show that it classifies."""
        return [self.classifier.name] if self.classifier.proven else []

    def tally(self) -> Answers:
        return Answers(self.classifier, self.labelled, self.read)

    def view(self, step: Step, sample: int) -> View:
        step = self.read(step) if self.read else step
        samples, labels = step.batch.samples, step.batch.labels
        got, wanted = (x.reshape(samples, -1) for x in step.blanked(self.classifier.position))
        truth = None
        if self.labelled and labels is not None:
            truth = self._ranking(true_classes(labels, wanted, samples)[[sample]].astype(int))
        return View(self._ranking(wanted[sample]), self._ranking(got[sample]), truth)

    def _ranking(self, row: np.ndarray) -> Answer:
        """From a sample's scores, or from the number of its class."""
        if row.dtype.kind != "f":
            return Answer(classes=[(self._name(int(row[0])), None)])
        [chances] = self.classifier.probabilities(row[None])
        best = np.argsort(-row, kind="stable")[:_CLASSES_SHOWN].tolist()
        return Answer(classes=[(self._name(each), float(chances[each])) for each in best])

    def _name(self, number: int) -> str:
        return self.class_names.get(number, f"class {number}")
