"""The default gate, on outputs that are made up so that the right verdict is known."""

from contextlib import closing

import numpy as np
import pytest

import calib
from calib.comparison.entry import Entry
from calib.comparison.limits import Limits
from calib.comparison.records import Row
from calib.comparison.reference import Reference
from calib.comparison.samples import Samples
from calib.data import as_loader, record
from calib.data.spool import Spool
from calib.errors import BackendError, DataError
from calib.signature import TensorSpec
from tests.graphs import normal

SPECS = [TensorSpec("index", np.dtype("int64"), ("N", 1))]


def judged(wanted, got, labels=None, metric=None, task=None, **limits):
    """The verdict on outputs `got` of a float model that gives `wanted`; each is a dict by name."""

    def runner(outputs):
        return lambda inputs: [output[inputs[0][:, 0]] for output in outputs.values()]

    indices = np.arange(len(next(iter(wanted.values()))))[:, None]
    data = as_loader(indices, labels=labels, batch_size=50)
    with record(data, SPECS) as recording, closing(Spool(bounded=True)) as spool:
        samples = Samples(recording, SPECS, SPECS, 50, {})
        reference = Reference(
            runner(wanted), samples, spool, list(wanted), metric, task and calib.task(task)
        )
        entry = Entry(Row("any", "int8"))
        entry.add_scores(reference.score(runner(got), "any"), reference.scores)
    return Limits(**limits).gate(reference).judge(entry.row)


def noisy(values, sqnr_db):
    """With noise this far below the values' spread."""
    return values + normal(*values.shape, seed=99) * values.std() * 10 ** (-sqnr_db / 20)


@pytest.mark.parametrize(("samples", "centred_db"), [(4, -1), (100, 4)])
def test_samples_that_are_much_alike_do_not_fail_a_sound_model(samples, centred_db):
    scene, changes = normal(1, 64, scale=50), normal(samples, 64)
    row = judged({"y": scene + changes}, {"y": scene + noisy(changes, centred_db)})
    assert row.sqnr_db > 30
    assert row.passed


def classified(samples, classes=100, seed=0):
    """Logits that are true log-odds, and their labels. Most samples have a clear winner."""
    labels = np.random.default_rng(seed).integers(classes, size=samples)
    return 4 * (normal(samples, classes, seed=seed) + 4 * np.eye(classes)[labels]), labels


LOGITS, LABELS = classified(500)
VALUES = normal(200, 64)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("samples", [1, 5, 20, 250])
def test_a_sound_classifier_passes_and_a_ruined_one_fails_on_any_samples(samples, labelled):
    for seed in range(10):
        logits, labels = classified(samples, seed=seed)
        wanted, labels = {"y": logits}, labels if labelled else None
        assert judged(wanted, {"y": noisy(logits, 22)}, labels).passed
        assert judged(wanted, {"y": noisy(logits, -10)}, labels).passed is False


def test_close_calls_that_flip_cost_nothing():
    got = noisy(LOGITS, 18)
    row = judged({"y": LOGITS}, {"y": got})
    assert row.passed
    assert row.estimated_drop < 0.01 < 1 - row.agreement


def test_the_estimate_finds_lost_accuracy_that_an_offset_hides_from_sqnr():
    logits, labels = classified(4000)
    wanted, got = {"y": logits - 40}, {"y": noisy(logits, 8) - 40}
    row = judged(wanted, got)
    assert (row.passed, row.sqnr_db > 25) == (False, True)
    assert "estimated accuracy drops" in row.reason
    assert row.estimated_drop == pytest.approx(judged(wanted, got, labels).drop, rel=0.4)


def test_probabilities_give_the_estimate_that_their_logits_give():
    def estimate(form):
        return judged({"y": form(LOGITS)}, {"y": form(noisy(LOGITS, 8))}).estimated_drop

    as_probabilities = estimate(lambda x: np.exp(x) / np.exp(x).sum(axis=1, keepdims=True))
    assert as_probabilities == pytest.approx(estimate(lambda x: x))


@pytest.mark.parametrize("scale", [0.01, 100])
@pytest.mark.parametrize(("sqnr_db", "passed"), [(16, True), (14, False)])
def test_an_embedding_needs_15_db_and_no_more(sqnr_db, passed, scale):
    assert judged({"y": scale * VALUES}, {"y": scale * noisy(VALUES, sqnr_db)}).passed is passed


@pytest.mark.parametrize("offset", [1000 * np.eye(64)[0], 1e6, np.where(VALUES > 1, -1e9, 0)])
def test_a_large_constant_or_a_mask_hides_no_noise(offset):
    wanted = {"y": np.float32(VALUES + offset)}
    assert judged(wanted, {"y": np.float32(noisy(VALUES, 20) + offset)}).passed
    row = judged(wanted, {"y": np.float32(noisy(VALUES, 0) + offset)})
    assert (row.passed, row.sqnr_db > 40) == (False, True)
    assert "owes its SQNR to a constant" in row.reason


def test_labels_excuse_only_the_output_that_they_show_to_classify():
    features = normal(500, 100, seed=5)
    wanted = {"features": features, "logits": LOGITS}
    assert judged(wanted, {"features": features, "logits": LOGITS / 2}, LABELS).passed
    row = judged(wanted, {"features": features / 2, "logits": LOGITS}, LABELS)
    assert row.reason == "its output 'features' has an SQNR of 6.02 dB, less than 15"


def test_a_model_with_one_answer_for_all_is_not_shown_to_classify():
    bias = 10 * np.eye(64)[0]
    row = judged({"y": VALUES + bias}, {"y": 0 * VALUES + bias}, np.zeros(200, int))
    assert (row.accuracy, row.passed) == (1, False)


def test_a_metric_replaces_the_default_sqnr_but_not_one_that_is_given():
    outputs = {"y": VALUES}, {"y": VALUES / 2}
    assert judged(*outputs, metric=lambda *_: 1).passed
    assert not judged(*outputs, metric=lambda *_: 1, min_sqnr_db=15).passed
    assert not judged({"y": LOGITS}, {"y": LOGITS / 2}, LABELS, min_sqnr_db=15).passed


def test_a_drop_within_sampling_error_passes_unless_the_limit_was_given():
    logits, labels = classified(20)
    logits[0, labels[0] - 1] = logits[0, labels[0]] - 0.01
    got = logits.copy()
    got[0, labels[0] - 1] += 0.02
    row = judged({"y": logits}, {"y": got}, labels)
    assert (row.drop, row.passed) == (pytest.approx(0.05), True)
    assert not judged({"y": logits}, {"y": got}, labels, max_drop=0.01).passed


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.minimum(LABELS + 1, 99), "probably count from 1"),
        (LABELS + 1, "count from 1"),
        (np.maximum(LABELS - 1, 0), "background class"),
        (99 - LABELS, "another order"),
        (LABELS[::-1], "preprocessing"),
    ],
)
def test_labels_near_chance_are_refused_with_the_likely_cause(labels, cause):
    with pytest.raises(DataError, match=cause):
        judged({"y": LOGITS}, {"y": LOGITS}, labels)


@pytest.mark.parametrize("labels", [None, LABELS])
@pytest.mark.parametrize(("sqnr_db", "passed"), [(25, True), (0, False)])
def test_a_model_that_gives_only_its_class_is_checked(sqnr_db, passed, labels):
    row = judged({"y": LOGITS.argmax(1)}, {"y": noisy(LOGITS, sqnr_db).argmax(1)}, labels)
    assert row.passed is passed
    assert (row.accuracy is None) == (labels is None)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x > 2,
        lambda x: np.uint8(np.clip(128 + 40 * x, 0, 255)),
        lambda x: np.where(x > 0, "yes", "no"),
    ],
    ids=["rare mask", "pixels", "words"],
)
@pytest.mark.parametrize("beside", [{}, {"z": VALUES}])
def test_outputs_that_are_not_floats_are_checked(form, beside):
    wanted = {"y": form(VALUES), **beside}
    assert judged(wanted, {"y": form(noisy(VALUES, 35)), **beside}).passed
    assert judged(wanted, {"y": form(0 * VALUES), **beside}).passed is False


@pytest.mark.parametrize(
    ("wanted", "got", "reason"),
    [
        (normal(8, 3, 4), normal(8, 2, 4), "give a task or a metric"),
        (normal(8, 0, 4), normal(8, 0, 4), "no values to compare"),
        (np.full((8, 2, 2), np.inf), normal(8, 2, 2), "no values to compare"),
    ],
)
def test_what_cannot_be_compared_does_not_pass(wanted, got, reason):
    row = judged({"y": wanted}, {"y": got})
    assert row.passed is False
    assert reason in row.reason


def test_nan_in_place_of_a_masked_score_fails_the_row():
    with pytest.raises(BackendError, match="NaN"):
        judged({"y": np.float32([[1, -np.inf]])}, {"y": np.float32([[1, np.nan]])})
