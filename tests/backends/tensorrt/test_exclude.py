"""An excluded layer stays float, or the route refuses."""

from dataclasses import replace

import numpy as np
import pytest

import calib
import calib.tensorrt
from calib.backends.tensorrt import TensorRTBackend
from tests import loudness
from tests.graphs import normal, parse, run, sqnr
from tests.refine.models import uneven_transformer

X = normal(8, 4, 6, 6)


@pytest.fixture(scope="module")
def excluded():
    """The middle layer reads a channel that one 8-bit grid would lose."""
    sizes = np.float32([300, 1, 1, 1])[:, None, None]
    model = parse(
        """(float[N, 4, 6, 6] x) => (float[N, 4, 6, 6] y, float[N, 4, 6, 6] z) {
            [first] a = Conv(x, w1)
            b = Relu(a)
            turned = Transpose<perm = [0, 1, 3, 2]>(b)
            [middle] c = Conv(turned, w2)
            d = Relu(c)
            [last] y = Conv(d, w3)
            [beside] z = Conv(b, w3)
        }""",
        w1=normal(4, 4, 1, 1) * sizes[..., None],
        w2=normal(4, 4, 1, 1, seed=1) / sizes,
        w3=(4, 4, 1, 1),
    )
    return model, calib.calibrate(model, X, exclude="middle", refine="none")


def test_the_calibrator_route_keeps_a_conv_before_a_relu(with_calibrators, excluded, tmp_path):
    model, calibration = excluded
    quantized = calib.quantize(model, calibration, TensorRTBackend("calibrator"))
    with quantized.open() as runner:
        assert sqnr(run(model, X)[0], runner([X])[0]) > 30
    assert "'b' is kept out of the cache" in quantized.float_ops["beside"]
    assert quantized.integer_share == 0.5

    quantized.save(tmp_path / "m.onnx")
    calib.tensorrt.write_cache(calibration, tmp_path / "cache")
    served = calib.tensorrt.calibrator(model, calibration).read_calibration_cache()
    assert served == (tmp_path / "cache").read_bytes() == (tmp_path / "m.onnx.cache").read_bytes()
    assert set(calib.tensorrt.read_cache(tmp_path / "cache").scales) == {"x", "a", "d", "y", "z"}


def test_a_version_1_calibration_needs_its_model(excluded, tmp_path):
    model, path = excluded[0], tmp_path / "cache"
    old = replace(excluded[1], float_only=("c",), node_outputs={})
    with pytest.raises(calib.CalibrationError, match="give the model too"):
        calib.tensorrt.write_cache(old, path, version="10.3")
    calib.tensorrt.write_cache(old, path, model=model, version="10.3")
    assert set(calib.tensorrt.read_cache(path).scales) == {"x", "a", "d", "y", "z"}


def test_an_input_that_refinement_made_gets_no_scale(tmp_path):
    model, path = calib.load_model(uneven_transformer()), tmp_path / "adjusted.onnx"
    calibration = calib.calibrate(model, normal(16, 6, 32), exclude="last")
    calib.tensorrt.write_model(model, calibration, path)
    calib.tensorrt.write_cache(calibration, tmp_path / "cache", model=path, version="10.3.0")
    [layer] = [node for node in calib.load_model(path).onnx.graph if node.name == "last"]
    assert layer.inputs[0].name == "second_smoothed"
    assert "second_smoothed" not in calib.tensorrt.read_cache(tmp_path / "cache").scales


@pytest.mark.parametrize("route", ["entropy", "minmax"])
def test_tensorrts_own_routes_refuse(excluded, route):
    with pytest.raises(calib.OptionError, match="cannot keep the excluded nodes in float"):
        calib.quantize(*excluded, TensorRTBackend(route, X))


@pytest.mark.parametrize("route", ["calibrator", "entropy"])
def test_what_auto_keeps_float_is_refused_by_no_route(with_calibrators, route):
    data = loudness.batches(32)
    calibration = calib.calibrate(loudness.MODEL, data)
    backend = TensorRTBackend(route, **({"data": data} if route == "entropy" else {}))
    quantized = calib.quantize(loudness.MODEL, calibration, backend)
    with quantized.open() as runner:
        score = sqnr(run(loudness.PROTO, *data[0])[0], runner(data[0])[0])
    assert (score > 25) == ("culprit" in quantized.float_ops) == (route == "calibrator")
