import math

import numpy as np
import pytest

from calib.errors import DataError
from calib.metrics import Agreement, CentredSqnr, Sqnr, TopK, class_indices, class_scores

SCORES = np.array([[0.1, 0.7, 0.2], [0.5, 0.3, 0.2], [0.2, 0.3, 0.5], [0.6, 0.1, 0.3]])


def measured(metric, *batches):
    for batch in batches:
        metric.update(*map(np.array, batch))
    return metric.value


@pytest.mark.parametrize(("k", "expected"), [(1, 0.25), (2, 0.75), (3, 1.0), (5, 1.0)])
def test_top_k_counts_samples_and_not_batches(k, expected):
    assert measured(TopK(k), (SCORES[:3], [1, 1, 0]), (SCORES[3:], [2])) == expected


def test_a_tie_is_no_free_hit():
    tied = np.zeros((10, 10))
    assert measured(TopK(1), (tied, range(10))) == 0.1
    assert measured(TopK(5), (tied, range(10))) == 0.5


def test_nan_scores_never_hit():
    assert measured(TopK(1), ([[np.nan, np.nan]], [0])) == 0


def test_agreement():
    assert measured(Agreement(), (SCORES, SCORES[[0, 3, 1, 2]])) == 0.5


@pytest.mark.parametrize("metric", [TopK(), Agreement(), Sqnr()])
def test_nothing_measured_is_not_zero(metric):
    assert metric.value is None


def test_sqnr_sums_power_over_batches():
    assert measured(Sqnr(), ([6.0], [6.0]), ([[9.0]], [[8.0]])) == pytest.approx(20)


@pytest.mark.parametrize(
    ("output", "reference", "expected"),
    [
        ([1.0, 0.0], [1.0, 0.0], math.inf),
        ([0.0], [0.0], math.inf),
        ([1.0], [0.0], -math.inf),
        ([np.nan], [1.0], -math.inf),
        ([11.0, -np.inf], [10.0, -np.inf], 20),
        (np.float16([55000]), np.float16([50000]), 20),
        (np.uint8([180]), np.uint8([200]), 20),
        (11.0, 10.0, 20),
    ],
)
def test_sqnr_at_the_edges(output, reference, expected):
    assert measured(Sqnr(), (output, reference)) == pytest.approx(expected, abs=0.05)


def test_sqnr_does_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        Sqnr().update(np.ones(1), np.ones(3))


@pytest.mark.parametrize(
    ("shape", "samples", "expected"),
    [
        ((4, 10), 4, (4, 10)),
        ((4, 10, 1, 1), 4, (4, 10)),
        ((10,), 1, (1, 10)),
        ((4,), 4, None),
        ((4, 1), 4, None),
        ((4, 7, 10), 4, None),
        ((3, 10), 4, None),
        ((4, 0, 6), 4, None),
        ((), 1, None),
    ],
)
def test_which_outputs_are_class_scores(shape, samples, expected):
    scores = class_scores(np.zeros(shape, np.float32), samples)
    assert (None if scores is None else scores.shape) == expected


@pytest.mark.parametrize(
    "labels", [[1, 0, 2, 0], [[1], [0], [2], [0]], [1.0, 0, 2, 0], np.eye(3)[[1, 0, 2, 0]]]
)
def test_forms_of_label(labels):
    assert class_indices(np.array(labels), SCORES).tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 2, 3], "label 3 is not a class .* 0 to 2"),
        ([0, 1, 2, -1], "label -1 is not"),
        ([0, 1, 2, 0.5], "label 0.5 is not"),
        ([0, 1, 2, np.nan], "label nan is not"),
        (["cat"] * 4, "not class indices"),
        (SCORES, r"shape \[4, 3\] do not fit"),
        ([0, 1], r"shape \[2\] do not fit"),
    ],
)
def test_labels_that_are_no_classes(labels, message):
    with pytest.raises(DataError, match=message):
        class_indices(np.array(labels), SCORES)


def test_centred_sqnr_takes_each_place_s_mean_out_of_sequences_of_any_length():
    random = np.random.default_rng(0)
    offsets = 1e6 * random.normal(size=(9, 50))
    batches = [offsets[:steps] + random.normal(size=(4, steps, 50)) for steps in (3, 9, 5, 9)]
    assert measured(CentredSqnr(), *((x + 0.1, x) for x in batches)) == pytest.approx(20, abs=0.3)


@pytest.mark.parametrize("reference", [np.ones((9, 4)), np.eye(4)[:1], np.array([1.0, 2.0])])
def test_what_is_not_seen_to_vary_has_no_centred_sqnr(reference):
    assert measured(CentredSqnr(), (reference + 1, reference)) is None
