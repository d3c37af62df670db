import tracemalloc

import numpy as np
import pytest

from calib.comparison.classifier import Classifier
from calib.comparison.records import EXACT_SQNR_DB
from calib.comparison.scoring import Scorer
from calib.comparison.tasks import Step
from calib.comparison.tasks.classification import ClassExaminer
from calib.data import Batch
from calib.errors import BackendError, OptionError

ONE = Batch([], None, 1)
TEN = np.full((1, 4), 10.0)


def test_a_row_shows_its_worst_output():
    scorer = Scorer(dict(enumerate(["a", "b", "c", "words"])), examiner=None, metric=None)
    words = np.array(["cat"])
    scorer.update(Step(ONE, [TEN + 0.1, TEN + 1, TEN, words], [TEN, TEN, TEN, words], "abcd"))
    assert scorer.scores().output_sqnr_db == pytest.approx({"a": 40, "b": 20, "c": EXACT_SQNR_DB})
    assert scorer.scores().sqnr_db == pytest.approx(20)


def test_an_output_of_another_shape_has_no_sqnr_but_reaches_the_metric():
    def boxes(outputs, labels):
        assert labels is None
        return sum(batch.shape[1] for batch in outputs[0])

    scorer = Scorer(dict(enumerate(["boxes", "b"])), examiner=None, metric=boxes)
    scorer.update(Step(ONE, [TEN, TEN], [TEN, TEN], "abcd"))
    scorer.update(Step(ONE, [TEN[:, :3], TEN], [TEN, TEN], "abcd"))
    scores = scorer.scores()
    assert (scores.accuracy, scores.sqnr_db, scores.output_sqnr_db["boxes"]) == (7, None, None)


@pytest.mark.parametrize(
    ("result", "kind"),
    [({}, OptionError), ({"f1": "high"}, OptionError), (None, OptionError), (np.nan, BackendError)],
)
def test_a_metric_must_give_a_number(result, kind):
    scorer = Scorer(dict(enumerate(["y"])), examiner=None, metric=lambda outputs, labels: result)
    scorer.update(Step(ONE, [TEN], [TEN], "abcd"))
    with pytest.raises(kind, match="metric"):
        scorer.scores()


def test_built_in_metrics_keep_no_outputs():
    scorer = Scorer(
        dict(enumerate(["y"])), examiner=ClassExaminer(Classifier(0, "y"), True), metric=None
    )
    tracemalloc.start()
    for _ in range(100):
        output = np.ones((1, 25_000), np.float32)
        scorer.update(Step(Batch([], np.array([0]), 1), [output], [output], "abcd"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 15 * output.nbytes
    assert scorer.scores().accuracy == 1
