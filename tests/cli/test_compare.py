import json
from pathlib import Path

import numpy as np
import pytest

import calib
from calib.cli.data import Reader
from tests.cli.test_calibrate import AS_THEY_ARE

COMPARE = "compare model.onnx --backend onnxruntime --warmup 0 --iterations 2 --repetitions 1"
SAVED = f"{COMPARE} --calibration model.calib --json report.json"


def column(name):
    rows = json.loads(Path("report.json").read_text())["rows"]
    return {row["precision"]: row[name] for row in rows}


def a_quarter(outputs, labels):
    return 0.25


def test_the_whole_job_on_images(cli):
    data = f"--calibration-data images --data images {AS_THEY_ARE}"
    result = cli(f"{COMPARE} {data} --json report.json --quiet")
    assert (result.status, result.err) == (0, "")
    assert result.out == f"{calib.Report.load('report.json')}\n"
    assert column("accuracy") == {"fp32": 1, "int8": 1}


def test_the_floor_steers_calibration_and_is_not_the_gate(cli):
    fresh = f"{COMPARE} --calibration-data x.npy --data x.npy --min-sqnr-db 90 --json report.json"
    assert cli(f"{fresh} --format w8a8").status == 1
    assert column("integer_share")["int8"] == 1
    assert cli(f"{fresh} --floor-db 95").status == 0
    refused = cli(f"{SAVED} --data x.npy --format w8 --floor-db 20")
    assert "--format, --floor-db: only with --calibration-data" in refused.err


def test_a_failed_gate_gives_status_1_and_still_reports(cli):
    # Steps this coarse round every pixel to 0, so that one class wins each time.
    coarse = "--calibration-data x.npy --calibrator global:10000 --refine none"
    result = cli(f"{COMPARE} {coarse} --data x.npy --labels y.npy --json report.json")
    assert result.status == 1
    assert "onnxruntime" in result.out
    assert column("accuracy") == pytest.approx({"fp32": 1, "int8": 1 / 3})


@pytest.mark.parametrize("labels", ["other.txt", "other.npy"])
def test_given_labels_replace_those_of_a_folder(folder, labels):
    np.save("other.npy", np.full(12, 7))
    Path("other.txt").write_text("".join(f"{index}.png 7\n" for index in range(12)))
    loader = Reader((), {}).open("images", calib.load_model("model.onnx"), limit=5, labels=labels)
    assert [found.tolist() for _, found in loader.labelled()] == [[7] * 5]


def test_only_some_samples_and_precisions(cli):
    np.savez("wrong.npz", pictures=np.load("x.npy"), classes=np.zeros(12, int))
    data = "wrong.npz --input pictures --labels classes"
    assert cli(f"{SAVED} --data {data} --limit 4 --precision fp32").status == 0
    assert column("accuracy") == {"fp32": 0.5}


def test_settings_reach_the_report(cli):
    settings = "--scheme symmetric --threads 1 --batch-size 3 --max-drop 0.5 --min-sqnr-db 200"
    result = cli(f"{SAVED} --data x.npy --labels y.npy {settings} --metric {__name__}:a_quarter")
    report = calib.Report.load("report.json")
    assert result.status == 1
    assert (report.gate.max_drop, report.gate.min_sqnr_db) == (0.5, 200)
    assert (report.setup.threads, report.setup.batch_size, report.setup.warmup) == (1, 3, 0)
    assert column("scheme")["int8"] == "symmetric"
    assert column("accuracy") == {"fp32": 0.25, "int8": 0.25}


def test_the_table_survives_a_failure_to_write_json(cli, folder, monkeypatch):
    compare = calib.compare

    def compare_then_lose_the_folder(*args, **settings):
        report = compare(*args, **settings)
        (folder / "reports").rmdir()
        return report

    (folder / "reports").mkdir()
    monkeypatch.setattr(calib, "compare", compare_then_lose_the_folder)
    result = cli(f"{SAVED} --data x.npy --precision fp32 --json reports/report.json -q")
    assert result.status == 2
    assert "onnxruntime" in result.out
    assert result.err.startswith("Error: cannot write reports/report.json")


def test_labels_that_the_model_does_not_predict_are_refused_or_left_out(cli):
    np.savez("shifted.npz", x=np.load("x.npy"), labels=(np.load("y.npy") + 1) % 3)
    command = f"{SAVED} --data shifted.npz --precision int8"
    refused = cli(command)
    assert (refused.status, "do not fit the float model" in refused.err) == (2, True)
    assert cli(f"{command} --no-labels").status == 0
    assert column("accuracy") == {"int8": None}
