import onnx
import pytest

import calib
from calib.files import separate_inputs
from tests.graphs import normal, parse

SAMPLES = normal(8, 64)


def dense(seed=0):
    text = "(float[N, 64] x) => (float[N, 32] y) { y = MatMul(x, w) }"
    return parse(text, w=normal(64, 32, seed=seed))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working folder, in what seems a new process."""
    monkeypatch.chdir(tmp_path)
    with separate_inputs():
        yield tmp_path


@pytest.fixture
def split_model(folder):
    """`m.onnx`, with its weights in `m.bin`."""
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="m.bin")
    return folder / "m.onnx"


@pytest.fixture(scope="session")
def calibration():
    return calib.calibrate(dense(), SAMPLES, calibrator="min-max", refine="none")
