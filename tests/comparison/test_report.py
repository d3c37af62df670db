import json
from dataclasses import replace

import numpy as np
import pytest

from calib.comparison import Report, Row
from calib.comparison.gate import Gate
from calib.comparison.records import EXACT_SQNR_DB, Setup
from calib.errors import CalibError

SETUP = Setup(
    model="[red]net.onnx",
    method="MSE()",
    samples=1000,
    metric="top-1",
    reference_accuracy=0.76,
    threads=2,
    batch_size=1,
    shapes={"<b>": [1, 3, 224, 224]},
    warmup=3,
    iterations=20,
    repetitions=5,
    cpu="Some CPU",
    versions={"calib": "0.1.0"},
)
GATE = Gate("accuracy", 0.01, None)
FP32 = Row(
    "onnxruntime",
    "fp32",
    accuracy=0.76,
    top5=0.93,
    drop=0.0,
    agreement=1.0,
    sqnr_db=EXACT_SQNR_DB,
    latency_ms=20.0,
    latency_p95_ms=21.5,
    fps=50.0,
    speedup=1.0,
    size_bytes=102_000_000,
)
INT8 = replace(FP32, precision="int8", scheme="asymmetric", sqnr_db=24.44, latency_ms=0.00123)
CRASHED = Row("tvm", "int8", status="failed", reason="it [b]crashed")


def report_of(*rows, gate=GATE):
    return Report(SETUP, gate, [gate.judge(row) for row in rows])


def line_of(report, *start):
    cells = (line.split() for line in str(report).splitlines())
    return next(each for each in cells if tuple(each[: len(start)]) == start)


@pytest.mark.parametrize(
    ("reference", "accuracy", "passed"),
    [
        (0.76, 0.75, True),
        (1.0, 0.99, True),
        (float(np.float32(0.98)), float(np.float32(0.97)), True),
        (0.76, 0.77, True),
        (0.76, 0.74999, False),
    ],
)
def test_a_drop_of_exactly_the_limit_passes(reference, accuracy, passed):
    report = report_of(FP32, replace(INT8, accuracy=accuracy, drop=reference - accuracy))
    assert (report.passed, report.exit_status) == (passed, 0 if passed else 1)
    verdict = "Gate PASSED" if passed else "Gate FAILED for onnxruntime int8"
    assert str(report).endswith(f"{verdict}: FP32 top-1 - INT8 top-1 <= 0.01")


@pytest.mark.parametrize(("sqnr_db", "passed"), [(20.0, True), (19.9, False), (None, False)])
def test_the_sqnr_gate(sqnr_db, passed):
    row = replace(INT8, output_sqnr_db={"good": 40.0, "worst": sqnr_db})
    assert report_of(row, gate=Gate(None, 0.01, 20)).passed is passed


def test_a_report_with_no_quantized_row_has_not_passed():
    assert report_of(FP32).passed is None


def test_no_gate_is_said():
    for report in (report_of(INT8, gate=Gate(None, 0.01, None)), report_of(FP32)):
        assert "There was no gate" in str(report)
        assert report.exit_status == 0


@pytest.mark.parametrize("gate", [GATE, Gate(None, 0.01, None)])
@pytest.mark.parametrize(("requested", "status"), [(True, 3), (False, 1)])
def test_a_row_that_did_not_run_shows_dashes_and_cannot_pass(gate, requested, status):
    report = report_of(INT8, replace(CRASHED, requested=requested), gate=gate)
    assert (report.passed, report.exit_status) == (False, status)
    assert line_of(report, "tvm") == ["tvm", "int8", *"-" * 11, "not", "run"]
    assert "tvm int8 failed: it [b]crashed" in str(report)


def test_a_simulated_row_is_gated_on_its_accuracy():
    row = replace(INT8, status="simulated", fps=None, requested=True)
    assert report_of(row).exit_status == 0
    assert report_of(replace(row, drop=0.5)).exit_status == 1


def test_the_table():
    report = report_of(FP32, INT8, CRASHED)
    assert " ".join(line_of(report, "onnxruntime", "int8")) == (
        "onnxruntime int8 asymmetric 0.7600 0.9300 0.0000 1.0000 24.4"
        " 0.00123 21.5 50.0 1.00x 102 pass"
    )
    assert "exact" in line_of(report, "onnxruntime", "fp32")
    assert max(map(len, str(report).splitlines())) <= 120
    for text in ("[red]net.onnx", "<b> [1, 3, 224, 224]", "2 threads", "1000 samples", "Some CPU"):
        assert text in str(report)


def test_json_has_null_for_what_was_not_measured(tmp_path):
    report = report_of(FP32, CRASHED)
    report.save(tmp_path / "r.json")
    saved = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (saved["passed"], saved["format_version"]) == (False, 1)
    for key in ("scheme", "accuracy", "agreement", "sqnr_db", "fps", "latency_ms"):
        assert saved["rows"][1][key] is None
    assert Report.load(tmp_path / "r.json") == report


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "cut off"),
        (lambda text: "[]", "not a report"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "newer"),
        (lambda text: text.replace('"backend"', '"other"'), "damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, damage, message):
    path = tmp_path / "r.json"
    report_of(FP32).save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(CalibError, match=message):
        Report.load(path)
