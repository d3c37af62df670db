"""Bad input gets one message and status 2, and changes no file."""

import signal

import numpy as np
import onnx
import pytest

import calib
from tests.cli.conftest import classifier, contents

CALIBRATE = "calibrate model.onnx -o model.calib"
QUANTIZE = "quantize model.onnx --calibration model.calib"
COMPARE = "compare model.onnx --data x.npy --backend onnxruntime"


@pytest.fixture(autouse=True)
def awkward_files(folder):
    (folder / "cut.calib").write_bytes((folder / "model.calib").read_bytes()[:100])
    (folder / "link.onnx").symlink_to("model.onnx")
    np.save("nhwc.npy", np.load("x.npy").transpose(0, 2, 3, 1))
    np.save("nan.npy", np.load("x.npy") * np.nan)
    retrained = classifier()
    retrained.graph.initializer[0].raw_data = np.ones(12 * 27, np.float32).tobytes()
    onnx.save(retrained, "other.onnx", save_as_external_data=True, location="weights.bin")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("calibrate absent.onnx --data x.npy -o a", "absent.onnx"),
        ("calibrate x.npy --data x.npy -o a", "ONNX model"),
        (f"{CALIBRATE} --data '[red]absent.npy'", "[red]absent.npy"),
        (f"{CALIBRATE} --data ''", "'--data': it is empty"),
        (f"{CALIBRATE} --data absent --crop 8", "no file or folder absent"),
        (f"{CALIBRATE} --data nhwc.npy", "NHWC"),
        (f"{CALIBRATE} --data nan.npy", "NaN"),
        (f"{CALIBRATE} --data images", "224"),
        (f"{CALIBRATE} --data x.npy --mean 0,0,0", "--mean: only for a folder of images"),
        (f"{CALIBRATE} --data images --crop big", "'big'"),
        (f"{CALIBRATE} --data images --crop 1x2x3", "'1x2x3'"),
        (f"{CALIBRATE} --data images --mean red", "'red'"),
        (f"{CALIBRATE} --data x.npy --limit 0", "--limit"),
        (f"{CALIBRATE} --data x.npy --calibrator magic", "min-max"),
        (f"{CALIBRATE} --data x.npy --exclude haed", "'head'"),
        (f"{QUANTIZE} -o a --backend tmv", "tvm"),
        (f"{QUANTIZE} -o a --shape 1x3x8x8", "NAME=SHAPE"),
        (f"{QUANTIZE} -o a --shape y=1x3x8x8", "'y'"),
        ("quantize model.onnx --calibration cut.calib -o a", "cut.calib"),
        ("quantize other.onnx --calibration model.calib -o a", "other.onnx"),
        (COMPARE, "either --calibration"),
        (f"{COMPARE} --calibration model.calib --calibration-data x.npy", "either --calibration"),
        (f"{COMPARE} --calibration model.calib --refine none", "--refine: only with"),
        (f"{COMPARE} --calibration model.calib --metric absent:f", "cannot import 'absent:f'"),
        (f"{COMPARE} --calibration model.calib --metric math:pi", "not a function"),
        (f"{COMPARE} --calibration model.calib --labels absent.npy", "absent.npy"),
    ],
)
def test_the_message_names_the_cause(cli, folder, command, cause):
    before = contents(folder)
    result = cli(f"{command} --quiet")
    assert (result.status, result.out) == (2, "")
    assert result.err.count("Error: ") == 1
    assert cause in result.err.partition("Error: ")[2]
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("calibrate model.onnx --data x.npy -o absent/a", "there is no folder absent"),
        ("calibrate model.onnx --data x.npy -o images", "it is a folder"),
        ("calibrate model.onnx --data x.npy -o ./x.npy", "also an input"),
        ("calibrate model.onnx --data x.npy -o link.onnx", "also an input"),
        ("calibrate other.onnx --data x.npy -o weights.bin", "also an input"),
        ("calibrate model.onnx --data images -o images/0.png", "also an input"),
        ("calibrate model.onnx --data images -o images/labels.txt", "also an input"),
        ("calibrate model.onnx --data . -o y.npy", "also an input"),
        (f"{QUANTIZE} -o model.onnx", "also an input"),
        (f"{QUANTIZE} -o model.calib", "also an input"),
        (f"{COMPARE} --calibration-data x.npy --labels y.npy --json y.npy", "also an input"),
        (f"{COMPARE} --calibration-data x.npy --json absent/a", "there is no folder absent"),
    ],
)
def test_an_output_is_refused_before_the_work(cli, monkeypatch, command, cause):
    for work in ("calibrate", "quantize", "compare"):
        monkeypatch.setattr(calib, work, lambda *args, **options: pytest.fail("the work began"))
    result = cli(command)
    assert result.status == 2
    assert cause in result.err


def test_a_bug_does_not_pass_for_a_failed_gate(cli, monkeypatch):
    monkeypatch.setattr(calib, "load_model", lambda path: 1 / 0)
    result = cli(f"{COMPARE} --calibration model.calib")
    assert result.status == 70
    assert "ZeroDivisionError" in result.err


def test_ctrl_c_is_no_bug_though_native_code_turns_it_into_one(cli, monkeypatch):
    def load_model(path):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise TypeError("expected a path") from None

    monkeypatch.setattr(calib, "load_model", load_model)
    result = cli(f"{COMPARE} --calibration model.calib")
    assert (result.status, result.err.splitlines()[-1]) == (130, "Interrupted.")


@pytest.mark.parametrize(
    "command",
    [
        "quantize split.onnx --calibration model.calib --backend openvino -o split.xml",
        "scales split.onnx --calibration model.calib -o split",
    ],
)
def test_a_side_file_never_replaces_an_input(cli, folder, command):
    if "openvino" in command:
        pytest.importorskip("openvino")
    options = {"location": "split.bin", "size_threshold": 0}
    onnx.save(onnx.load("model.onnx"), "split.onnx", save_as_external_data=True, **options)
    before = contents(folder)
    result = cli(command)
    assert (result.status, "also an input" in result.err) == (2, True), result.err
    assert contents(folder) == before
