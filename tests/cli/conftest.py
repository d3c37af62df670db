"""A folder that holds a small classifier and its data, and a way to run `calib` in it."""

import shlex
import shutil
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from PIL import Image

from calib.cli import main
from tests.graphs import parse

# The class of an image is its brightest colour.
CLASSIFIER = """
(float[N, 3, 8, 8] x) => (float[N, 3] scores) {
    [conv] features = Conv(x, kernel)
    active = Relu(features)
    pooled = GlobalAveragePool(active)
    flat = Flatten(pooled)
    [head] scores = Gemm(flat, votes)
}
"""


@dataclass
class Result:
    status: int
    out: str
    err: str


def classifier():
    kernel = np.tile(np.eye(3)[:, :, None, None], (4, 1, 3, 3)) / 9
    votes = np.tile(np.eye(3), (4, 1))
    return parse(CLASSIFIER, opset=18, kernel=np.float32(kernel), votes=np.float32(votes))


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    onnx.save(classifier(), folder / "model.onnx")
    labels = np.arange(12) % 3
    pixels = np.random.default_rng(0).integers(0, 100, (12, 3, 8, 8), dtype=np.uint8)
    pixels[np.arange(12), labels] += 100
    pixels[-1, -1, 0, 0] = 255
    samples = pixels.astype(np.float32) / 255
    np.save(folder / "x.npy", samples)
    np.save(folder / "y.npy", labels)
    np.savez(folder / "both.npz", pictures=samples, classes=labels)
    (folder / "images").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image.transpose(1, 2, 0)).save(folder / "images" / f"{index}.png")
    rows = "".join(f"{index}.png {label}\n" for index, label in enumerate(labels))
    (folder / "images" / "labels.txt").write_text(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        command = "calibrate model.onnx --data x.npy -o model.calib --calibrator min-max -q"
        assert not main(command.split(), standalone_mode=False)
    return folder


@pytest.fixture
def folder(template, tmp_path, monkeypatch):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(folder, capsys):
    def run(command):
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(command))
        return Result(ending.value.code, *capsys.readouterr())

    return run


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
