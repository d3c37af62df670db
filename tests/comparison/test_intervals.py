import numpy as np
import pytest
from scipy import stats

from calib.comparison import intervals
from calib.comparison.classifier import Classifier
from calib.comparison.scoring import Scorer
from calib.comparison.tasks import Step
from calib.comparison.tasks.classification import ClassExaminer
from calib.data import Batch


@pytest.mark.parametrize(("hits", "samples"), [(0, 1), (1, 1), (7, 10), (790, 1000), (48, 48)])
def test_a_share_s_interval_is_wilson_s(hits, samples):
    wanted = stats.binomtest(hits, samples).proportion_ci(method="wilson")
    assert intervals.of_share(hits, samples) == pytest.approx(list(wanted))


def test_the_paired_interval_holds_the_true_drop_about_95_times_in_100():
    draws = np.random.default_rng(0).multinomial(500, [0.04, 0.02, 0.94], size=2000)
    found = [intervals.of_paired_drop(lost, gained, 500) for lost, gained, _ in draws]
    assert 0.94 < np.mean([low <= 0.02 <= high for low, high in found]) < 0.97


def test_the_speed_s_interval_comes_from_the_rounds():
    medians = np.log([0.010, 0.012, 0.011])
    rounds = [[0.001, time, 9.0] for time in np.exp(medians)]
    wanted = stats.t.interval(0.95, 2, loc=np.log(90), scale=stats.sem(medians))
    assert intervals.of_speed(90, rounds) == pytest.approx(np.exp(wanted))
    assert intervals.of_speed(90, rounds[:1]) is None


@pytest.mark.parametrize(
    ("labels", "metric", "accuracy", "drop"),
    [
        (np.zeros(5, int), None, intervals.of_share(2, 5), intervals.of_paired_drop(2, 1, 5)),
        (None, None, None, intervals.of_share(3, 5)),
        (np.zeros(5, int), lambda outputs, labels: 1, None, None),
    ],
)
def test_scores_have_the_intervals_that_the_data_allows(labels, metric, accuracy, drop):
    scorer = Scorer({0: "y"}, ClassExaminer(Classifier(0, "y"), labels is not None), metric)
    reference, output = np.eye(2)[[0, 0, 0, 1, 1]], np.eye(2)[[0, 1, 1, 0, 1]]
    scorer.update(Step(Batch([], labels, 5), [output], [reference], ["y"]))
    assert (scorer.scores().accuracy_interval, scorer.scores().drop_interval) == (accuracy, drop)
