import json
import zipfile

import numpy as np
import onnx_ir as ir
import pytest

import calib
from tests.graphs import normal, small_resnet

DATA = normal(12, 3, 12, 12)


@pytest.fixture(scope="module")
def calibration():
    return calib.calibrate(small_resnet(), DATA, calibrator="average-max", exclude=["head"])


@pytest.fixture
def path(calibration, tmp_path):
    calibration.save(tmp_path / "model.calib")
    return tmp_path / "model.calib"


def test_a_file_holds_everything(calibration, path):
    loaded = calib.Calibration.load(path)
    for field in ("method", "samples", "ranges", "excluded", "fingerprint", "inputs", "shapes"):
        assert getattr(loaded, field) == getattr(calibration, field)
    for method in ("average-max", "moving-average", "entropy"):
        assert loaded.with_calibrator(method).ranges == calibration.with_calibrator(method).ranges
    loaded.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_with_calibrator_equals_calibrating_again(calibration):
    again = calib.calibrate(small_resnet(), DATA, calibrator="percentile:99", refine="none")
    assert calibration.with_calibrator(calib.Percentile(99)).ranges == again.ranges


def test_qparams_follow_the_range(calibration):
    low, high = calibration.ranges["x"]
    assert calibration.qparams("x", scheme="symmetric").scale == np.float32(max(-low, high) / 127)
    with pytest.raises(calib.OptionError, match="nearest are 'x'"):
        calibration.qparams("xx")
    with pytest.raises(calib.OptionError, match="unknown scheme"):
        calibration.qparams("x", scheme="affine")


def test_changed_weights_are_refused(calibration):
    changed = small_resnet()
    changed.graph.initializer[1].raw_data = bytes(32)
    with pytest.raises(calib.CalibrationError, match="have changed"):
        calib.quantize(changed, calibration)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: data[:200] + bytes(20) + data[220:], "damaged"),
        (lambda data: b"x: 3c010204\n", "not a calibration file"),
    ],
)
def test_a_bad_file_is_refused(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(calib.CalibrationError, match=message):
        calib.Calibration.load(path)


def test_a_newer_format_is_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        manifest = {"format": "calib.calibration", "version": 99}
        archive.writestr("calibration.json", json.dumps(manifest))
    with pytest.raises(calib.CalibrationError, match=r"newer format \(version 99\)"):
        calib.Calibration.load(path)


def test_a_failed_save_leaves_the_earlier_file(calibration, path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", full_disk)
    with pytest.raises(calib.CalibError, match="No space left"):
        calibration.save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


@pytest.mark.parametrize(
    ("exclude", "wanted"),
    [("stem", ("stem",)), (["*er"], ("inner", "outer")), (["Gemm", "head"], ("head",))],
)
def test_exclusions_are_names_globs_or_operators(exclude, wanted):
    assert calib.calibrate(small_resnet(), DATA, exclude=exclude).excluded == wanted


def test_an_exclusion_that_matches_nothing_shows_the_nearest():
    with pytest.raises(calib.OptionError, match=r"'stme' matches no node; .* 'stem'"):
        calib.calibrate(small_resnet(), DATA, exclude=["stme"])


def test_a_model_that_normalising_changed_is_refused():
    model = calib.load_model(small_resnet())
    model.onnx.graph[-1].attributes["alpha"] = ir.AttrFloat32("alpha", 2)
    with pytest.raises(calib.ModelError, match=r"'y' changed .* at Gemm 'head'"):
        calib.calibrate(model, DATA)
