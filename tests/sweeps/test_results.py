import csv
import json

import pytest

import calib
from calib.sweeps.summary import AXES

HOSTILE = '=HYPERLINK("x"),\n\x1b[31m名'


def record(**changes):
    settings = {"model": HOSTILE, "calibrator": "mse", "samples": 8, "seed": 0, "refine": "none"}
    rest = {"scheme": "symmetric", "backend": "tvm", "status": "measured", "reason": None}
    return settings | rest | {"drop": -0.5, "sqnr_db": 30.0, "fps": None, "passes": []} | changes


@pytest.fixture
def results():
    failed = record(samples=16, status="failed", reason="it\nbroke", drop=None, sqnr_db=None)
    return calib.SweepResults([record(), record(seed=1, sqnr_db=32.0), failed])


def test_json_and_the_dataframe_hold_the_records(results, tmp_path):
    results.save(tmp_path / "r.json")
    assert calib.SweepResults.load(tmp_path / "r.json") == results
    frame = results.to_dataframe()
    assert (list(frame.columns), frame.sqnr_db.mean()) == (list(record()), 31.0)


def test_csv_keeps_text_as_text_and_numbers_as_numbers(results, tmp_path):
    results.save(tmp_path / "r.CSV")
    with (tmp_path / "r.CSV").open(encoding="utf-8", newline="") as file:
        first, *_ = csv.DictReader(file)
    assert (first["model"], first["drop"], first["fps"]) == (f"'{HOSTILE}", "-0.5", "")


def test_the_table_joins_seeds_and_escapes_names(results):
    lines = str(results).splitlines()
    assert lines[0].startswith('model =HYPERLINK("x"),\\n\\x1b[31m名, calibrator mse')
    assert lines[2].split() == ["samples", "drop", "SQNR", "dB", "ran"]
    assert lines[3].split() == ["8", "-0.5000", "+-0.0000", "31.0", "+-1.4", "2/2"]
    assert lines[4].split() == ["16", "-", "-", "0/1"]
    assert lines[-1] == "1 failed: it broke"


def test_trials_without_formats_stay_apart_from_those_with_them(tmp_path):
    calib.SweepResults([record(), record(formats="w8", min_sqnr_db=25.0)]).save(tmp_path / "r.json")
    results = calib.SweepResults.load(tmp_path / "r.json")
    assert [line.split()[0] for line in str(results).splitlines()[2:]] == ["formats", "-", "w8"]
    assert "25.0 dB" in results.to_markdown()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": "calib-report"}, "not a sweep result"),
        ({"format": "calib-sweep", "format_version": 2}, "newer format"),
        ({"format": "calib-sweep", "format_version": 1, "trials": [{}]}, "damaged"),
        ({"format": "calib-sweep", "format_version": "1"}, "a whole number, but '1'"),
        ({"format": "calib-sweep", "format_version": 1, "trials": [float("nan")]}, "NaN is not"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "r.json").write_text(json.dumps(content))
    with pytest.raises(calib.CalibError, match=message):
        calib.SweepResults.load(tmp_path / "r.json")


def test_a_figure_that_was_edited_into_text_is_named(tmp_path):
    trial = dict.fromkeys([*AXES, "status", "reason"]) | {"accuracy": "n/a"}
    calib.SweepResults([trial]).save(tmp_path / "r.json")
    with pytest.raises(calib.CalibError, match="accuracy is 'n/a'"):
        calib.SweepResults.load(tmp_path / "r.json")
