"""A save that fails half-way, in a real process with a real limit on what it may write."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest

import calib
from calib.files import atomic_write
from tests.graphs import normal, small_resnet

KILLED_WHILE_SAVING = """
import os, signal, sys
from calib.files import atomic_write

with atomic_write(sys.argv[1]) as scratch:
    scratch.with_name("model.onnx.data").write_text("new weights")
    scratch.write_text("half a mod")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@contextmanager
def room_for(size):
    """The kernel fails any write past this size, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # A module that is imported meanwhile would leave half of its bytecode behind, for good.
        with patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def earlier(tmp_path):
    files = {tmp_path / "model.onnx": "old model", tmp_path / "model.onnx.data": "old weights"}
    for file, text in files.items():
        file.write_text(text)
    return files


@pytest.fixture(scope="module")
def results():
    model = calib.load_model(small_resnet())
    calibration = calib.calibrate(model, normal(2, 3, 12, 12))
    quantized = calib.quantize(model, calibration, target="avx2")
    return {"model": model, "calibration": calibration, "quantized": quantized}


@pytest.mark.parametrize("result", ["model", "calibration", "quantized"])
def test_a_full_disk_leaves_the_earlier_files(results, result, earlier, tmp_path):
    with pytest.raises(calib.CalibError, match=r"model\.onnx: File too large"), room_for(500):
        results[result].save(tmp_path / "model.onnx")
    assert {file: file.read_text() for file in tmp_path.iterdir()} == earlier


@pytest.mark.parametrize("room", [100, 3000])
def test_a_full_disk_under_openvino_is_explained(results, room, tmp_path, monkeypatch):
    openvino = pytest.importorskip("openvino")
    monkeypatch.setattr(openvino, "save_model", room_for(room)(openvino.save_model))
    quantized = calib.quantize(results["model"], results["calibration"], "openvino")
    with pytest.raises(calib.CalibError, match=r"cannot write m\.xml \(is the disk full"):
        quantized.save("m.xml")
    assert not list(tmp_path.iterdir())


def test_a_failed_link_step_names_the_users_file():
    with pytest.raises(calib.BackendError) as caught, atomic_write("m.so") as scratch:
        raise calib.BackendError(f"ld: {scratch}: No space left on device")
    assert str(caught.value) == "cannot write m.so: ld: m.so: No space left on device"


def test_a_full_temporary_folder_is_explained(results):
    with pytest.raises(calib.CalibError, match="cannot write"), room_for(500):
        calib.quantize(results["model"], results["calibration"])


def test_a_failure_to_flush_the_model_leaves_its_earlier_weights(earlier, tmp_path, monkeypatch):
    def fail_on_the_model(descriptor):
        if os.fstat(descriptor).st_size == len("new model"):
            raise OSError("no space")

    monkeypatch.setattr(os, "fsync", fail_on_the_model)
    path = tmp_path / "model.onnx"
    with pytest.raises(calib.CalibError, match="no space"), atomic_write(path) as scratch:
        scratch.with_name("model.onnx.data").write_text("new weights")
        scratch.write_text("new model")
    assert {file: file.read_text() for file in tmp_path.iterdir()} == earlier


def test_the_weights_of_a_renamed_model_are_not_replaced(earlier, tmp_path):
    path = tmp_path / "model.onnx"
    path.rename(tmp_path / "float.onnx")
    with pytest.raises(calib.CalibError, match="another model's"), atomic_write(path) as scratch:
        scratch.with_name("model.onnx.data").write_text("new weights")
        scratch.write_text("new model")
    assert (tmp_path / "model.onnx.data").read_text() == "old weights"


def test_a_kill_leaves_the_earlier_files(earlier, tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path / "model.onnx"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert {file: file.read_text() for file in earlier} == earlier
