import warnings
from pathlib import Path

import pytest

import calib
from tests.cli.conftest import contents
from tests.cli.test_compare import COMPARE


def test_a_failed_gate_still_gets_every_file_whatever_its_suffix(cli):
    coarse = "--calibration-data x.npy --calibrator global:10000 --refine none"
    files = "--html page --markdown summary --json r.html"
    assert cli(f"{COMPARE} {coarse} --data x.npy --labels y.npy {files}").status == 1
    report = calib.Report.load("r.html")
    assert [layer.name for layer in report.evidence.layers] == ["conv", "head"]
    assert Path("page").read_text(encoding="utf-8") == report.to_html()
    assert Path("summary").read_text(encoding="utf-8") == report.to_markdown()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("--html nowhere/r.html", "there is no folder"),
        ("--markdown x.npy", "also an input"),
        ("--html r --markdown ./r", "--html and --markdown both name r"),
    ],
)
def test_bad_outputs_are_refused_before_the_work(cli, folder, files, message):
    before = contents(folder)
    result = cli(f"{COMPARE} --calibration model.calib --data x.npy {files}")
    assert (result.status, result.out, contents(folder)) == (2, "", before)
    assert message in result.err


def test_a_sweep_writes_its_pages(cli, monkeypatch):
    from calib.cli import sweep_file
    from tests.pages.results import sweep

    monkeypatch.setattr(sweep_file, "read_sweep", lambda path: {"models": {}})
    monkeypatch.setattr(calib, "sweep", lambda **arguments: sweep("net"))
    assert cli("sweep s.toml --html s.html --markdown s.md").status == 3
    for name in ("s.html", "s.md"):
        assert "8 of 9 trials ran" in Path(name).read_text(encoding="utf-8")


def test_progress_warnings_and_errors_carry_no_escape_sequences(cli, monkeypatch):
    def load_model(path):
        with calib.progress.task("a\x1b[2J"):
            warnings.warn("b\x1b]0;title\x07", calib.CalibWarning, stacklevel=1)
        raise calib.ModelError("c\r\nd\x9b")

    monkeypatch.setattr(calib, "load_model", load_model)
    result = cli(f"{COMPARE} --calibration model.calib --data x.npy")
    assert result.err == "a\\x1b[2J\nWarning: b\\x1b]0;title\\x07\nError: c\\r\nd\\x9b\n"
    assert "\\x1b]0;" in cli(f"{COMPARE} --data x.npy extra\x1b]0;").err
