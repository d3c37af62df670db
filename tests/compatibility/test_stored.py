"""Files of every format version still open, whole."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import calib
from calib.refine.adjustments import Adjustments
from tests.compatibility.stored import FOLDER, VERSIONS, int8_output
from tests.graphs import normal, run, sqnr


def each_version(kind):
    folders = [FOLDER / f"{kind}-{version}" for version in range(1, VERSIONS[kind] + 1)]
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def read(path):
    assert path.exists(), "a new version needs a sample: python -m tests.compatibility.stored"
    return json.loads(path.read_text(encoding="utf-8"))


def assert_kept(old, new, where="the file"):
    """`new` may have more fields and a later version, but has lost nothing."""
    if isinstance(old, dict):
        for key in old.keys() - {"version", "written_by"}:
            assert key in new, f"{where} lost {key}"
            assert_kept(old[key], new[key], key)
    elif isinstance(old, list):
        for before, after in zip(old, new, strict=True):
            assert_kept(before, after, where)
    else:
        assert old == new, where


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {
            name: json.load(archive.open(name))
            if name.endswith(".json")
            else np.load(archive.open(name)).tolist()
            for name in archive.namelist()
        }


@each_version("calibration")
def test_a_calibration_keeps_its_ranges_and_statistics(folder, tmp_path):
    expected = read(folder / "expected.json")
    calibration = calib.Calibration.load(folder / "model.calib")
    assert {name: list(pair) for name, pair in calibration.ranges.items()} == expected["ranges"]
    again = calibration.with_calibrator("min-max").ranges
    assert {name: list(pair) for name, pair in again.items()} == expected["min_max_ranges"]
    calibration.save(tmp_path / "again.calib")
    assert_kept(members(folder / "model.calib"), members(tmp_path / "again.calib"))


@each_version("calibration")
def test_a_calibration_quantizes_its_model_as_it_did(folder, tmp_path):
    expected = read(folder / "expected.json")
    x, y = np.float32(expected["x"]), np.float32(expected["y"])

    def likeness(calibration):
        return sqnr(y, int8_output(folder / "model.onnx", calibration, x, tmp_path / "int8.onnx"))

    calibration = calib.Calibration.load(folder / "model.calib")
    unrounded = replace(calibration, adjustments=Adjustments(calibration.adjustments.rescalings))
    # Another CPU may round a value or two the other way; a lost adjustment moves them all.
    assert likeness(calibration) > 50 > likeness(unrounded)


def test_a_version_1_calibration_fits_its_graph_with_subgraphs_and_no_other():
    folder = FOLDER / "calibration-1"
    calibration = calib.Calibration.load(folder / "branching.calib")
    inputs = [normal(8, 2, 4), np.array(True)]
    with calib.quantize(folder / "branching.onnx", calibration).open() as runner:
        assert sqnr(run(folder / "branching.onnx", *inputs)[0], runner(inputs)[0]) > 30
    with pytest.raises(calib.CalibrationError, match="another model"):
        calibration.model_for(folder / "model.onnx")


def test_a_version_1_calibration_fits_its_torch_module_even_when_saved_again(tmp_path):
    torch = pytest.importorskip("torch")
    from tests.compatibility.modules import clamped

    calib.Calibration.load(FOLDER / "calibration-1/module.calib").save(tmp_path / "again.calib")
    calibration, module, x = (
        calib.Calibration.load(tmp_path / "again.calib"),
        clamped(),
        normal(16, 8),
    )
    with calib.quantize(module, calibration).open() as runner:
        assert sqnr(module(torch.tensor(x)).detach().numpy(), runner([x])[0]) > 30


@each_version("report")
def test_a_report_opens_whole(folder, tmp_path):
    stored = read(folder / "report.json")
    report = calib.Report.load(folder / "report.json")
    assert [row.status for row in report.rows] == ["measured", "measured", "measured", "failed"]
    assert (report.passed, report.exit_status) == (False, 3)
    assert "onnxruntime" in str(report)
    assert all(layer in report.to_html() for layer in ("inner", "outer", "head"))
    report.save(tmp_path / "again.json")
    assert_kept(stored, read(tmp_path / "again.json"))


@each_version("sweep")
def test_a_sweep_result_opens_whole(folder):
    stored = read(folder / "sweep.json")
    results = calib.SweepResults.load(folder / "sweep.json")
    assert [record["calibrator"] for record in results] == ["min-max", "mse"]
    assert "min-max" in str(results)
    assert_kept(stored["trials"], results.records)
