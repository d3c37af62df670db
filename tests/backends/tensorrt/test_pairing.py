"""Scales for an adjusted model meet that model, and never the original."""

import numpy as np
import onnx
import pytest

import calib
import calib.tensorrt
from calib.backends.tensorrt import TensorRTBackend
from tests.graphs import normal, parse, run, sqnr
from tests.refine.models import uneven_resnet, uneven_transformer

pytestmark = pytest.mark.usefixtures("version_10")


@pytest.fixture(
    scope="module",
    params=[(uneven_resnet, (3, 8, 8)), (uneven_transformer, (6, 32))],
    ids=["resnet", "transformer"],
)
def refined(request):
    make, shape = request.param
    model, x = calib.load_model(make()), normal(16, *shape)
    return model, x, calib.calibrate(model, x, refine="best")


def weights(model):
    return {tensor.name: tensor.raw_data for tensor in model.graph.initializer}


def saved_weights(model, folder):
    model.save(folder / "expected.onnx")
    return weights(onnx.load(folder / "expected.onnx"))


def test_the_original_is_refused_with_the_remedy(refined, tmp_path):
    model, _, calibration = refined
    remedy = r'write_model\(.*refine="none"'
    with pytest.raises(calib.CalibrationError, match=remedy):
        calib.tensorrt.calibrator(model, calibration)
    for given in (None, model):
        with pytest.raises(calib.CalibrationError, match=remedy):
            calib.tensorrt.write_cache(calibration, tmp_path / "cache", model=given)
    assert not (tmp_path / "cache").exists()

    plain = calibration.with_calibrator("min-max")
    assert calib.tensorrt.calibrator(model, plain).read_calibration_cache()
    with pytest.raises(calib.CalibrationError, match="another model"):
        calib.tensorrt.calibrator(calibration.adjusted(model), plain)


def test_another_graph_is_refused(refined):
    other = parse("(float[1] x) => (float[1] y) { y = Relu(x) }")
    with pytest.raises(calib.CalibrationError, match="another model"):
        calib.tensorrt.calibrator(other, refined[2])


@pytest.mark.parametrize("rounded", [False, True])
def test_the_adjusted_model_is_accepted_in_any_form(refined, rounded, tmp_path):
    model, _, calibration = refined
    adjusted, path = calibration.adjusted(model, rounded=rounded), tmp_path / "adjusted.onnx"
    adjusted.save(path)
    for form in (adjusted, path, onnx.load(path)):
        calib.tensorrt.write_cache(calibration, tmp_path / "cache", model=form)
        served = calib.tensorrt.calibrator(form, calibration).read_calibration_cache()
        assert served == (tmp_path / "cache").read_bytes()


def test_the_cache_route_ships_the_adjusted_model(refined, tmp_path):
    model, x, calibration = refined
    path = tmp_path / "m.onnx"
    calib.quantize(model, calibration, TensorRTBackend("calibrator")).save(path)
    expected = calibration.adjusted(model, rounded=True)
    assert weights(onnx.load(path)) == saved_weights(expected, tmp_path)

    model.save(tmp_path / "original.onnx")
    assert sqnr(run(tmp_path / "original.onnx", x)[0], run(path, x)[0]) > 25
    scales = calib.tensorrt.read_cache(tmp_path / "m.onnx.cache").scales
    assert scales == {
        name: np.float32(calibration.qparams(name, "symmetric").scale)
        for name in calibration.ranges
    }


def test_float_rows_and_tensorrts_own_scales_use_the_original(version_10, refined, tmp_path):
    model, x, calibration = refined
    for options in ({"precision": "fp32"}, {"precision": "fp16"}, {"route": "minmax", "data": x}):
        calib.tensorrt.build_engine(model, calibration, **options)
        built = weights(version_10.builds[-1].model)
        assert saved_weights(model, tmp_path).items() <= built.items()


def test_the_original_is_refused_even_when_normalised_and_saved(tmp_path):
    calibration = calib.calibrate(uneven_resnet(), normal(8, 3, 8, 8))
    calib.load_model(uneven_resnet()).save(tmp_path / "again.onnx")
    with pytest.raises(calib.CalibrationError):
        calib.tensorrt.write_cache(
            calibration, tmp_path / "cache", version="10.3.0", model=tmp_path / "again.onnx"
        )
