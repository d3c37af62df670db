import numpy as np
import pytest

import calib
from calib.cli.sweep_file import read_sweep
from tests.cli.test_sweep import ONE_MODEL

COMPARE = "compare model.onnx --calibration model.calib --backend onnxruntime -q --data x.npy"
QUICK = "--precision int8 --threads 1 --iterations 1 --repetitions 1 --json r.json"


def test_a_task_takes_options(cli):
    result = cli(f"{COMPARE} {QUICK} --task embedding --task-option output=scores")
    assert result.status == 0, result.err
    assert calib.Report.load("r.json").rows[0].metrics["cosine"] > 0.999


def test_amounts_as_labels_are_a_regression(cli):
    np.save("means.npy", np.load("x.npy").mean(axis=(2, 3)) * 4)
    result = cli(f"{COMPARE} {QUICK} --labels means.npy")
    assert result.status == 0, result.err
    assert "regression, evident" in result.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--task boxes", "unknown task 'boxes'"),
        ("--task-option pooling=first", "only with --task"),
        ("--task embedding --task-option first", "NAME=VALUE"),
        ("--task embedding --task-option output=other", "'scores' float32 [1, 3]"),
    ],
)
def test_a_bad_task_is_explained(cli, options, message):
    result = cli(f"{COMPARE} {options}")
    assert result.status not in (0, 1)
    assert message in result.err


def test_a_sweep_file_names_a_task_with_its_options(folder):
    (folder / "s.toml").write_text(ONE_MODEL + 'task = { name = "embedding", pooling = "last" }')
    assert read_sweep(folder / "s.toml")["task"] == calib.task("embedding", pooling="last")
