"""The example plugin works by name wherever calib's own parts do."""

import json

import numpy as np
import pytest

import calib
from calib.comparison.options import choose_backends
from tests.graphs import normal, run, small_resnet, sqnr

pytestmark = pytest.mark.usefixtures("example")
DATA = normal(32, 3, 12, 12)


def test_the_calibrator_takes_its_argument():
    calibration = calib.calibrate(small_resnet(), DATA, calibrator="sigma:2", refine="none")
    assert calibration.method == "Sigma(width=2.0)"
    wanted = DATA.mean() + np.array([-2, 2]) * DATA.std()
    np.testing.assert_allclose(calibration.ranges["x"], wanted, rtol=0.01)


def test_the_pass_follows_a_preset_and_respects_overrides():
    options = {"calibrator": "sigma:2", "refine": ["fast", "whole-inputs"]}
    assert calib.calibrate(small_resnet(), DATA, **options).ranges["x"] == (DATA.min(), DATA.max())
    fixed = calib.calibrate(small_resnet(), DATA, overrides={"x": (-1, 1)}, **options)
    assert fixed.ranges["x"] == (-1, 1)


def test_the_backend_runs_what_it_saves(tmp_path):
    model = small_resnet()
    quantized = calib.quantize(model, calib.calibrate(model, DATA), "unfused")
    quantized.save(tmp_path / "int8.onnx")
    with quantized.open() as runner:
        [got] = runner([DATA])
    assert sqnr(run(tmp_path / "int8.onnx", DATA)[0], got) > 80
    assert 25 < sqnr(run(model, DATA)[0], got) < 80


def test_the_command_line_and_the_child_process(cli, folder):
    method = "--calibrator sigma:5 --refine fast,whole-inputs"
    made = cli(f"calibrate model.onnx --data x.npy -o new.calib {method}")
    assert "Sigma(width=5.0)" in made.out and "WholeInputs()" in made.out
    assert "unfused      usable" in cli("backends").out
    result = cli(
        "compare model.onnx --calibration new.calib --data x.npy --backend unfused --json r"
    )
    assert result.status == 0, result.err
    rows = json.loads((folder / "r").read_text())["rows"]
    assert [(row["backend"], row["status"]) for row in rows] == [("unfused", "measured")] * 2


def test_a_sweep():
    results = calib.sweep(
        small_resnet(),
        calibration_data=DATA,
        data=DATA,
        calibrators=["sigma:4"],
        refinements=["whole-inputs"],
        backends=["unfused"],
    )
    [record] = results.records
    assert (record["status"], record["backend"]) == ("measured", "unfused")
    assert (record["method"], record["passes"]) == ("Sigma(width=4.0)", ["WholeInputs()"])


def test_compare_takes_the_backend_by_default():
    assert "unfused" in [each.name for each in choose_backends(None)]


def test_errors_list_the_plugins():
    with pytest.raises(calib.OptionError, match="percentile, sigma"):
        calib.calibrate(small_resnet(), DATA, calibrator="absent")
    with pytest.raises(calib.OptionError, match="downstream-ranges, whole-inputs"):
        calib.calibrate(small_resnet(), DATA, refine="absent")
    with pytest.raises(calib.OptionError, match="tvm, unfused"):
        calib.backend("absent")
