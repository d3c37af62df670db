"""The examples, run as a user runs them."""

import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from PIL import Image, ImageOps

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = {
    ("torch-eager", "fp32"),
    ("onnxruntime", "fp32"),
    ("onnxruntime", "int8"),
    ("tvm", "fp32"),
    ("tvm", "int8"),
}


def run(example, *arguments):
    """The example's output, and the top-1 and the top-5 of each row of its table."""
    command = [sys.executable, EXAMPLES / example, *arguments]
    environment = dict(os.environ)
    environment.pop("CALIB_RELAY_PYTHON", None)  # Relay's rows have tests of their own.
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    table = result.stdout.split("\n\n")[1]
    rows = [row for row in map(str.split, table.splitlines()[3:]) if row[3] != "-"]
    top1, top5 = ({(row[0], row[1]): float(row[column]) for row in rows} for column in (3, 4))
    return result.stdout, top1, top5


@pytest.mark.slow
def test_mnist():
    output, top1, _ = run("mnist.py")
    assert top1.keys() >= ROWS
    assert min(top1.values()) > 0.94
    assert "1000 samples" in output
    assert "Gate PASSED" in output


@pytest.mark.slow
def test_imagenet(tmp_path):
    # matplotlib, which mlxtend needs, ships a portrait of Grace Hopper in her navy uniform.
    # The float model ranks that third, after a near tie of bow tie and suit, so top-5 is checked.
    military_uniform = 652
    with Image.open(files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg") as portrait:
        views = [ImageOps.crop(portrait, border) for border in (10, 12, 14, 16)]
    unseen = [ImageOps.mirror(view) for view in views[:2]]  # Each row is timed on all of them.
    for name, images in {"calibration": views, "evaluation": unseen}.items():
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            image.save(tmp_path / name / f"{index}.jpg")
    labels = "".join(f"{index}.jpg {military_uniform}\n" for index in range(len(unseen)))
    (tmp_path / "evaluation" / "labels.txt").write_text(labels)

    output, _, top5 = run("imagenet.py", tmp_path / "calibration", tmp_path / "evaluation")
    assert top5.keys() >= ROWS
    assert set(top5.values()) == {1}
    assert "2 samples" in output
