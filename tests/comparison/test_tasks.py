"""Choosing a task, and its way through `compare`, `tune`, sweeps and reports."""

import numpy as np
import pytest

import calib
from calib.comparison import reference
from tests.comparison.models import WEIGHTS, calibrate, classifier, compare, features
from tests.comparison.tasks import scenes
from tests.comparison.test_gate import LABELS, LOGITS, VALUES, judged

MODEL, X = classifier(), features(40)


@pytest.fixture(scope="module")
def calibration():
    return calibrate(MODEL, X)


def test_without_an_evident_task_sqnr_judges_and_the_choices_are_named(calibration):
    report = compare(MODEL, calibration, X, precisions=["int8"])
    assert (report.setup.task, report.gate.measure, report.passed) == (None, None, True)
    assert "not evident; choose with task= or --task: classification, detection" in str(report)
    assert "top-1" not in str(report)


def test_a_report_shows_and_keeps_the_figures_of_its_task(calibration, tmp_path):
    report = compare(MODEL, calibration, X, task="embedding")
    report.save(tmp_path / "report.json")
    assert calib.Report.load(tmp_path / "report.json") == report
    assert report.rows[0].metrics == {"cosine": 1, "recall_at_10": 1}
    for text in (str(report), report.to_markdown(), report.to_html()):
        assert "recall" in text
        assert "1 - cosine" in text
        assert "top-1" not in text


def test_outputs_beyond_the_spool_are_computed_again(calibration, monkeypatch):
    def metrics():
        options = {"task": "regression", "precisions": ["int8"]}
        return compare(MODEL, calibration, X, **options).rows[0].metrics

    spooled = metrics()
    monkeypatch.setattr(reference, "_MOST_SPOOLED", 200)
    assert metrics() == spooled


@pytest.mark.parametrize("task", ["classification", "embedding"])
def test_outputs_that_do_not_fit_are_shown_with_the_labels(task):
    outputs = {"maps": np.ones((8, 2, 3, 3), np.float32)}
    shown = r"'maps' float32 \[8, 2, 3, 3\], and the labels are int64 \[8\], starting with 0"
    with pytest.raises(calib.DataError, match=f"the task {task} needs .*{shown}"):
        judged(outputs, outputs, np.arange(8), task=task)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("embeding", {}, "choose from classification, detection, embedding"),
        ("embedding", {"pool": "first"}, "its options are output, pooling"),
        ("embedding", {"pooling": "max"}, "mean, first, last"),
    ],
)
def test_a_bad_task_is_refused(name, options, message):
    with pytest.raises(calib.OptionError, match=message):
        calib.task(name, **options)


def test_class_labels_do_not_stop_a_task_that_was_only_evident():
    pytest.importorskip("pycocotools")
    outputs = scenes.rows(*scenes.scenes(8))
    row = scenes.judged(outputs, outputs, np.arange(8))
    assert (row.passed, row.accuracy, row.metrics["map_vs_float"]) == (True, None, pytest.approx(1))
    with pytest.raises(calib.DataError, match="the labels are int64"):
        scenes.judged(outputs, outputs, np.arange(8), task=calib.task("detection"))


def test_a_classifier_has_its_figures_by_name_too():
    row = judged({"y": LOGITS}, {"y": LOGITS}, LABELS)
    assert row.metrics == {"top1": row.accuracy, "top5": row.top5, "agreement": 1}


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("form", [lambda x: x, lambda x: 1 / (1 + np.exp(-x))], ids=["logit", "p"])
def test_one_score_for_each_sample_tells_two_classes_apart(form, labelled):
    logits = 3 * VALUES[:, :1]

    def row(got):
        labels = (logits[:, 0] > 0).astype(int) if labelled else None
        return judged({"y": form(logits)}, {"y": form(got)}, labels, task="classification")

    assert row(logits + 0.02).passed
    assert row(logits + 3).passed is False
    assert row(logits + 3).agreement == np.mean((logits > 0) == (logits > -3))


def test_a_metric_gets_the_float_outputs_and_its_first_figure_is_gated():
    def closeness(outputs, float_outputs):
        error = np.abs(outputs[0] - float_outputs[0]).mean()
        return {"closeness": -error, "error": error}

    row = judged({"y": VALUES}, {"y": VALUES + 0.5}, metric=closeness)
    assert (row.metrics["closeness"], row.metrics["error"]) == pytest.approx((-0.5, 0.5))
    assert (row.drop, row.passed) == (pytest.approx(0.5), False)


def test_a_metric_is_gated_in_place_of_the_task_which_still_gives_its_figures():
    def count(outputs, labels, float_outputs):
        return len(labels) + len(float_outputs)

    row = judged({"y": LOGITS}, {"y": -LOGITS}, LABELS, metric=count, task="embedding")
    assert (row.metrics["count"], row.passed) == (501, True)
    assert row.metrics["cosine"] == pytest.approx(-1)


def test_tune_holds_the_budget_of_the_task(calibration):
    data = calib.as_loader(X, labels=X @ WEIGHTS)
    tuning = calib.tune(MODEL, calibration, data, threads=1)
    assert (tuning.task, tuning.passed) == ("regression", True)
    assert "RMS error" in str(tuning)


def test_a_sweep_shows_the_figures_of_the_task_and_tells_tasks_apart(tmp_path):
    def sweep(task):
        options = {"refinements": "none", "timed": False, "threads": 1, "store": tmp_path}
        return calib.sweep(MODEL, X, X, task=task, **options)

    assert "recall@10" in str(results := sweep("embedding"))
    assert "Against samples: cosine" in results.to_html()
    assert list(sweep("regression").records[0]["metrics"]) == ["relative_rms_error"]
