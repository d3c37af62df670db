from dataclasses import replace

import numpy as np
import pytest

from calib.backends.quantized import quantize
from calib.comparison import Report
from calib.data import as_loader
from calib.errors import CalibWarning, DataError, OptionError
from calib.interface.lookup import backend
from tests.backends.process.faulty import Faulty, Missing
from tests.comparison.models import (
    WEIGHTS,
    calibrate,
    classifier,
    compare,
    features,
    graph,
    labels_with_misses,
)

MODEL = classifier()
X = features(50)
LABELS = labels_with_misses(X, second_best=10, worst=5)


@pytest.fixture(scope="module")
def calibration():
    return calibrate(MODEL, features(256, seed=2))


def test_the_figures_are_those_of_the_quantized_model(calibration, capfd, tmp_path):
    with quantize(MODEL, calibration, backend="onnxruntime").open(threads=1) as run:
        [got] = run([X])
    wanted = X @ WEIGHTS
    capfd.readouterr()

    data = as_loader(X, labels=LABELS, batch_size=7)
    report = compare(MODEL, calibration, data, batch_size=8, max_drop=0.1)

    assert capfd.readouterr().out == ""
    fp32, int8 = report.rows
    assert (fp32.accuracy, fp32.top5, fp32.drop, fp32.speedup) == (0.7, 0.9, 0, 1)
    assert (int8.precision, int8.scheme, int8.status) == ("int8", "asymmetric", "measured")
    assert int8.accuracy == np.mean(got.argmax(1) == LABELS)
    assert int8.agreement == np.mean(got.argmax(1) == wanted.argmax(1))
    sqnr_db = 10 * np.log10(np.sum(wanted**2) / np.sum((got - wanted) ** 2))
    assert int8.sqnr_db == pytest.approx(sqnr_db, abs=0.01)
    assert int8.fps == pytest.approx(8000 / int8.latency_ms)
    assert int8.sample_latency_ms == pytest.approx(int8.latency_ms / 8)
    assert int8.speedup == pytest.approx(fp32.latency_ms / int8.latency_ms)
    assert int8.shapes == {"x": [8, 16]}
    assert (report.passed, report.exit_status, report.setup.samples) == (True, 0, 50)
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report


def test_int8_alone_is_still_held_against_fp32(calibration):
    # Every input rounds to 0, so all scores tie and class 0 wins.
    ruined = replace(calibration, ranges={**calibration.ranges, "x": (-1e4, 1e4)})
    report = compare(MODEL, ruined, as_loader(X, labels=LABELS), precisions=["int8"])
    [row] = report.rows
    assert (row.accuracy, row.drop) == pytest.approx((np.mean(LABELS == 0), 0.7 - row.accuracy))
    assert (row.speedup, row.passed, report.exit_status) == (None, False, 1)
    assert report.setup.reference_accuracy == 0.7


def test_a_failure_costs_only_its_row(calibration):
    backends = [
        Faulty("crash", when="time", label="crashes"),
        Faulty("nan", label="overflows"),
        Missing("harmless"),
        "onnxruntime",
    ]
    report = compare(MODEL, calibration, X, backends=backends, precisions=["int8"], max_drop=0.1)
    crashed, overflowed, missing, healthy = report.rows
    assert [row.status for row in report.rows] == ["failed", "failed", "unavailable", "measured"]
    assert "signal 11" in crashed.reason
    assert "NaN" in overflowed.reason
    assert "not installed" in missing.reason
    assert (crashed.agreement, crashed.fps, crashed.passed) == (None, None, False)
    assert healthy.passed
    assert healthy.drop == pytest.approx(1 - healthy.agreement)
    assert (report.passed, report.exit_status, report.gate.measure) == (
        False,
        3,
        "estimated accuracy",
    )


def test_padding_counts_for_nothing_and_a_generator_is_drawn_once():
    model, x = classifier(batch=4), features(10)
    labels = labels_with_misses(x, worst=1)  # The last batch is padded with two hits.
    data = as_loader(iter([(x[:7], labels[:7]), (x[7:], labels[7:])]), inputs=[0], labels=1)
    report = compare(model, calibrate(model, x), data, precisions=["fp32"])
    assert (report.rows[0].accuracy, report.setup.samples, report.setup.batch_size) == (0.9, 10, 4)
    with pytest.raises(OptionError, match="fixed at 4"):
        compare(model, calibrate(model, x), x, batch_size=2)


@pytest.mark.slow
def test_a_metric_gets_all_samples_at_once(calibration):
    def closeness(outputs, targets):
        assert outputs[0].shape == targets.shape == (50, 10)
        return np.float32(-np.abs(outputs[0] - targets).mean())

    data = as_loader(X, labels=X @ WEIGHTS + 1)
    report = compare(MODEL, calibration, data, metric=closeness, batch_size=64)
    assert report.rows[0].accuracy == pytest.approx(-1)
    assert report.rows[1].shapes == {"x": [64, 16]}
    assert "FP32 closeness - INT8 closeness <= 0.01" in str(report)


@pytest.mark.slow
def test_sequences_of_varying_length_are_gated_by_sqnr():
    model = graph("(float[N, T, 16] x) => (float[N, T, 10] y)", "y = MatMul(x, w)")
    data = [features(2, length) for length in (3, 7, 5, 7)]
    report = compare(model, calibrate(model, data), data, min_sqnr_db=90)
    row = report.rows[1]
    assert (row.agreement, row.drop, row.shapes) == (None, None, {"x": [1, 7, 16]})
    assert 30 < row.sqnr_db < 60
    assert (report.exit_status, report.setup.samples) == (1, 8)


def test_bad_labels_are_refused_and_unlike_data_is_warned_of(calibration):
    data = as_loader(255 * X, labels=LABELS + 1)
    with pytest.warns(CalibWarning, match="does not look like"):  # noqa: SIM117
        with pytest.raises(DataError, match="label 10 is not a class"):
            compare(MODEL, calibration, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": float("nan")}, "max_drop"),
        ({"max_drop": -0.1}, "max_drop"),
        ({"max_drop": 2}, "one point is 0.01"),
        ({"min_sqnr_db": float("inf")}, "min_sqnr_db"),
        ({"metric": "top-1"}, "metric must be a function"),
        ({"iterations": 0}, "iterations"),
        ({"repetitions": 1.5}, "repetitions"),
        ({"warmup": -1}, "warmup"),
        ({"threads": 0}, "threads"),
        ({"batch_size": 0}, "batch_size"),
        ({"timeout": 0}, "timeout"),
        ({"precisions": ["int4"]}, "fp32, int8"),
        ({"backends": []}, "empty"),
        ({"backends": ["onnx"]}, "unknown backend"),
        ({"backends": ["onnxruntime", backend("onnxruntime")]}, "another label"),
        ({"scheme": "affine"}, "affine"),
        ({"target": "AVX-2"}, "unknown target"),
        ({"shapes": {"y": (1, 16)}}, "no input 'y'"),
        ({"shapes": {"x": "big"}}, "neither a shape"),
    ],
)
def test_bad_options(calibration, options, message):
    with pytest.raises(OptionError, match=message):
        compare(MODEL, calibration, X, **options)


@pytest.mark.slow
def test_a_module_on_every_installed_backend():
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(32, 10)]
    module = torch.nn.Sequential(*layers)
    report = compare(module, calibrate(module, X), X, backends=None, max_drop=0.1)
    on_the_cpu = ("onnxruntime", "openvino", "relay", "tvm")
    assert [(row.backend, row.precision) for row in report.rows if row.backend != "tensorrt"] == [
        ("torch-eager", "fp32"),
        *((name, precision) for name in on_the_cpu for precision in ("fp32", "int8")),
    ]
    for row in report.rows:
        assert row.ran, row.reason
        assert row.sqnr_db > (100 if row.precision == "fp32" else 30), str(report)
    assert report.passed
    assert (module.training, report.setup.reference) == (True, "torch")
