"""From the limits that the user gave, if any, to the gate for one model and its data."""

from __future__ import annotations

from dataclasses import dataclass

from calib.comparison.gate import ESTIMATE, Gate
from calib.comparison.labels import ENOUGH_SAMPLES
from calib.comparison.reference import Reference

_MAX_DROP = 0.01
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
        max_drop = _MAX_DROP if self.max_drop is None else float(self.max_drop)
        if reference.has_metric and self.min_sqnr_db is None:
            return Gate("accuracy", max_drop, None)
        min_sqnr_db = _MIN_SQNR_DB if self.min_sqnr_db is None else float(self.min_sqnr_db)
        shows_variety = reference.samples >= ENOUGH_SAMPLES
        return Gate(
            self._measure(reference),
            max_drop,
            min_sqnr_db,
            min_centred_sqnr_db=min(_MIN_CENTRED_SQNR_DB, min_sqnr_db) if shows_variety else None,
            max_changed=self._max_changed(reference),
            exempt=reference.proven_outputs if self.min_sqnr_db is None else [],
            allows_for_chance=self.max_drop is None and not reference.has_metric,
        )

    def _measure(self, reference: Reference) -> str | None:
        if reference.scores.accuracy is not None:
            return "accuracy"
        # An embedding has the shape of class scores, but its largest value means nothing.
        classifier = reference.classifier
        if classifier and (classifier.decisive or self.max_drop is not None):
            return ESTIMATE
        return None

    def _max_changed(self, reference: Reference) -> float | None:
        scores = reference.scores
        if scores.output_sqnr_db.keys() - scores.output_changes.keys():
            return _MAX_CHANGED_BESIDE_FLOATS
        return _MAX_CHANGED if self.min_sqnr_db is None or not scores.output_sqnr_db else None
