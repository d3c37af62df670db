"""From the limits that the user gave, if any, to the gate for one model and its data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from calib.comparison.gate import Gate
from calib.comparison.labels import ENOUGH_SAMPLES
from calib.comparison.reference import Reference
from calib.comparison.tasks.classification import MAX_DROP, ClassExaminer

_MIN_SQNR_DB = 15.0
# The noise is then half as large as what varies. It is well under the plain limit, since much of a
# sound model's output can be constant, as the logits of a thousand unlikely classes are.
_MIN_CENTRED_SQNR_DB = 6.0
# Of the values of an output that is not float. A sound classifier changes a few answers in a
# hundred. Beside floats, which tell the noise better, such outputs are often the order of close
# scores, and only their ruin is looked for.
_MAX_CHANGED, _MAX_CHANGED_BESIDE_FLOATS = 0.1, 0.5


@dataclass(frozen=True)
class Limits:
    """A limit that is given holds as it stands. One that is `None` suits the model and data."""

    max_drop: float | None = None
    min_sqnr_db: float | None = None

    def gate(self, reference: Reference) -> Gate:
        examiner, has_metric = reference.examiner, reference.has_metric
        max_drop = MAX_DROP if self.max_drop is None else float(self.max_drop)
        if has_metric and self.min_sqnr_db is None:
            return Gate("accuracy", max_drop, None)
        min_sqnr_db = _MIN_SQNR_DB if self.min_sqnr_db is None else float(self.min_sqnr_db)
        shows_variety = reference.samples >= ENOUGH_SAMPLES
        gate = Gate(
            "accuracy" if has_metric else None,
            max_drop,
            min_sqnr_db,
            min_centred_sqnr_db=min(_MIN_CENTRED_SQNR_DB, min_sqnr_db) if shows_variety else None,
            max_changed=self._max_changed(reference),
            exempt=list(examiner.outputs) if examiner and self.min_sqnr_db is None else [],
            allows_for_chance=self.max_drop is None and not has_metric,
        )
        if examiner is None or has_metric:
            return gate
        criterion = examiner.criterion
        if isinstance(examiner, ClassExaminer):
            # Scores that are not evidently of classes are gated as such only if the user asks.
            is_meant = reference.task_name is not None or self.max_drop is not None
            return replace(gate, measure=criterion.figure) if is_meant else gate
        return replace(
            gate,
            measure=criterion.figure,
            max_drop=criterion.max_drop if self.max_drop is None else max_drop,
            loss=criterion.loss,
            ceiling=criterion.ceiling,
            centred=gate.exempt if criterion.needs_centred_sqnr and shows_variety else [],
        )

    def _max_changed(self, reference: Reference) -> float | None:
        scores = reference.scores
        if scores.output_sqnr_db.keys() - scores.output_changes.keys():
            return _MAX_CHANGED_BESIDE_FLOATS
        return _MAX_CHANGED if self.min_sqnr_db is None or not scores.output_sqnr_db else None
