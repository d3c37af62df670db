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
    """The example's output, and the top-1 of each row of its table."""
    command = [sys.executable, EXAMPLES / example, *arguments]
    # On a busy machine, torch's spinning threads would slow it down many times over.
    environment = {**os.environ, "OMP_WAIT_POLICY": "PASSIVE"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    table = result.stdout.split("\n\n")[1]
    rows = [line.split() for line in table.splitlines()[3:]]
    return result.stdout, {(row[0], row[1]): float(row[3]) for row in rows if row[3] != "-"}


def test_mnist():
    output, top1 = run("mnist.py")
    assert top1.keys() >= ROWS
    assert min(top1.values()) > 0.94
    assert "1000 samples" in output
    assert "Gate PASSED" in output


@pytest.mark.slow
def test_imagenet(tmp_path):
    # matplotlib, which mlxtend needs, ships a portrait of Grace Hopper wearing a bow tie.
    bow_tie = 457
    with Image.open(files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg") as portrait:
        views = [ImageOps.crop(portrait, border) for border in (10, 12, 14, 16)]
    for name, images in {"calibration": views, "evaluation": map(ImageOps.mirror, views)}.items():
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            image.save(tmp_path / name / f"{index}.jpg")
    labels = "".join(f"{index}.jpg {bow_tie}\n" for index in range(len(views)))
    (tmp_path / "evaluation" / "labels.txt").write_text(labels)

    output, top1 = run("imagenet.py", tmp_path / "calibration", tmp_path / "evaluation")
    assert top1.keys() >= ROWS
    assert set(top1.values()) == {1}
    assert "4 samples" in output
