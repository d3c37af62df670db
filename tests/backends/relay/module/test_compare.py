import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tvm

import calib
from tests.backends.relay.module import networks
from tests.backends.relay.module.networks import images

pytestmark = [pytest.mark.slow, pytest.mark.relay_case]

ROOT = Path(__file__).parents[4]
BRIEFLY = {"warmup": 0, "iterations": 1, "repetitions": 1, "threads": 1}


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    path = tmp_path_factory.mktemp("relay") / "plain.calib"
    calib.calibrate(networks.plain(), images(16), calibrator="minmax").save(path)
    return calib.Calibration.load(path)


def test_a_module_gets_relay_rows_and_other_backends_say_why_not(calibration):
    backends = ["relay", "onnxruntime", "tensorrt"]
    unseen = images(5, seed=7)
    report = calib.compare(networks.plain(), calibration, unseen, backends=backends, **BRIEFLY)
    fp32, int8, *others = report.rows
    assert (fp32.status, fp32.sqnr_db) == ("measured", 300)
    assert (int8.status, int8.scheme, int8.float_ops) == ("measured", "symmetric", {})
    assert 28 < int8.sqnr_db < 60
    assert {row.backend for row in others} == {"onnxruntime", "tensorrt"}
    assert all(row.status == "unavailable" and "needs an ONNX" in row.reason for row in others)
    assert "against relay FP32" in str(report)


def test_a_calibration_gives_the_scales_that_quantize_does(calibration):
    _, thresholds = calib.relay.quantize(*networks.plain(), images(16), "minmax")
    scales = {name: calibration.qparams(name, "symmetric").scale for name in calibration.ranges}
    assert scales == pytest.approx({name: value / 127 for name, value in thresholds.items()})


def test_layers_that_stay_float_are_reported(calibration):
    with tvm.relay.quantize.qconfig(skip_conv_layers=[1]):
        quantized = calib.quantize(networks.plain(), calibration, "relay")
    assert quantized.float_ops == {"nn.conv2d#1": "the qconfig skips it"}


def test_changed_weights_are_refused(calibration):
    mod, params = networks.plain()
    params["p1"] = tvm.nd.array(params["p1"].numpy() * 2)
    with pytest.raises(calib.CalibrationError, match="another model"):
        calib.compare((mod, params), calibration, images(2))


def test_equal_weights_around_another_computation_are_refused():
    def module(bound):
        net = networks.Builder()
        x = tvm.relay.var("x", shape=networks.SHAPE)
        return net.finish(net.conv(tvm.relay.clip(x, -bound, bound)))

    calibration = calib.calibrate(module(0.1), images(2))
    assert calibration.model_for(module(0.1)).fingerprint == calibration.fingerprint
    with pytest.raises(calib.CalibrationError, match="another model"):
        calibration.model_for(module(6))


def test_the_fingerprint_is_the_same_in_another_process(calibration):
    code = (
        "from calib.calibration.native import as_native;"
        "from tests.backends.relay.module.networks import plain;"
        "print(as_native(plain()).fingerprint)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.strip() == calibration.fingerprint


def test_the_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "relay_quantize.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert 'out_dtype="int32"' in printed
    assert "Gate PASSED" in printed
