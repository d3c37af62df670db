"""A detector and a segmenter, each from one command."""

import json

import pytest
from click.testing import CliRunner

from calib.cli import main
from tests.comparison.tasks import squares

pytest.importorskip("pycocotools")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "options", "task", "figure"),
    [
        ("detector", "--labels instances.json", "detection", "map"),
        ("detector", "--labels yolo", "detection", "map"),
        ("detector", "--no-labels", "detection", "map_vs_float"),
        ("segmenter", "--labels masks", "segmentation", "miou"),
        (
            "segmenter",
            "--labels masks --override x=0,0.1 --formats w8a8 --refine none",
            "segmentation",
            "miou",
        ),
    ],
)
def test_the_task_is_found_and_judged(tmp_path, monkeypatch, model, options, task, figure):
    monkeypatch.chdir(tmp_path)
    squares.write_models(tmp_path)
    squares.write_photos(tmp_path)
    command = (
        f"compare {model}.onnx --calibration-data photos --data photos --preset yolo --letterbox 64"
        f" --backend onnxruntime --repetitions 1 --iterations 1 --json report.json {options}"
    )
    result = CliRunner().invoke(main, command)
    is_ruined = "--override" in options
    assert result.exit_code == is_ruined, result.output
    report = json.loads((tmp_path / "report.json").read_text())
    fp32, int8 = (row["metrics"][figure] for row in report["rows"])
    assert report["setup"]["task"] == task
    assert fp32 > 0.9
    assert (int8 < 0.5) if is_ruined else (int8 > 0.9)
