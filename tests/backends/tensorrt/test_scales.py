import numpy as np
import pytest

import calib
from calib.backends.tensorrt.cache import format_cache
from calib.backends.tensorrt.scales import cache_scales
from tests.graphs import normal, parse, run, small_resnet, sqnr

X = normal(4, 3, 12, 12)


@pytest.fixture
def cache(tmp_path):
    calibration = calib.calibrate(small_resnet(), X, calibrator="min-max", refine="none")
    calib.tensorrt.write_cache(calibration, tmp_path / "cache", version="10.3.0")
    return tmp_path / "cache"


def test_a_cache_holds_the_largest_magnitude_over_127(cache):
    assert calib.tensorrt.read_cache(cache).scales["x"] == np.float32(float(np.abs(X).max()) / 127)


def test_an_imported_cache_keeps_its_scales_and_runs_on_a_cpu(cache, tmp_path):
    calibration, missing = calib.tensorrt.import_cache(small_resnet(), cache)
    calibration.save(tmp_path / "imported")
    calibration = calib.Calibration.load(tmp_path / "imported")

    assert missing == []
    assert cache_scales(calibration) == calib.tensorrt.read_cache(cache).scales
    assert [calibration.ranges[name][0] < 0 for name in "abcj"] == [True, False, False, False]
    with calib.quantize(small_resnet(), calibration).open() as quantized:
        assert sqnr(run(small_resnet(), X)[0], quantized([X])[0]) > 28
    with pytest.raises(calib.CalibrationError, match="no statistics"):
        calibration.with_calibrator("mse")


def test_layers_that_lack_a_scale_stay_float(cache):
    lines = [line for line in cache.read_text().splitlines() if line[:2] not in ("x:", "e:", "j:")]
    cache.write_text("\n".join([*lines, "x: 0", "j: 7f800000", "ONNXTRT_Broadcast: 3c010204"]))
    calibration, missing = calib.tensorrt.import_cache(small_resnet(), cache)
    assert missing == ["x", "e", "j"]
    cache.write_text("\n".join(lines) + "\ne: 3d010204")
    calibration, _ = calib.tensorrt.import_cache(small_resnet(), cache)
    assert "'x' has no" in calib.quantize(small_resnet(), calibration).float_ops["stem"]


def test_another_models_cache_is_refused(cache):
    other = parse("(float[1] p) => (float[1] q) { q = Relu(p) }")
    with pytest.raises(calib.CalibrationError, match="none of the model's tensors"):
        calib.tensorrt.import_cache(other, cache)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("x y", r"2 of the model's 12 tensors \(17%\)"),
        ("x hidden y", r"2 of the model's 12 .* and 1 that the model lacks, such as \['hidden'\]"),
        ("x a b y", r"4 of the model's 12"),
        ("x a b c d e f g h i j k l m n o p q r s t y", "and 10 that the model lacks"),
    ],
)
def test_a_cache_that_shares_some_names_is_refused_with_the_share(tmp_path, names, message):
    (tmp_path / "cache").write_bytes(format_cache(dict.fromkeys(names.split(), 0.1), "10.3"))
    with pytest.raises(calib.CalibrationError, match=message):
        calib.tensorrt.import_cache(small_resnet(), tmp_path / "cache")


def test_a_cache_of_fused_and_renamed_tensors_imports(tmp_path):
    made_up = ["(Unnamed Layer* 4) [Shuffle]_output", "ONNXTRT_Broadcast_output", "w1_output"]
    names = ["x", "c", "e", "j", "renamed", *made_up]
    (tmp_path / "cache").write_bytes(format_cache(dict.fromkeys(names, 0.1), "10.3"))
    calibration, _ = calib.tensorrt.import_cache(small_resnet(), tmp_path / "cache")
    assert list(calibration.ranges) == ["x", "c", "e", "j"]


def test_masked_logits_and_excluded_nodes_get_no_scale():
    model = parse(
        """(float[N, 4] x, float[N, 4] mask) => (float[N, 4] y) {
            [kept] a = Neg(x)
            b = Abs(a)
            logits = Add(b, mask)
            y = Softmax(logits)
        }"""
    )
    data = {"x": normal(2, 4), "mask": np.float32([[0, 0, 0, -3e38]] * 2)}
    assert set(cache_scales(calib.calibrate(model, data, exclude="kept"))) == {"y"}
