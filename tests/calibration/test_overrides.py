import numpy as np
import pytest

import calib
from tests.graphs import normal, parse, small_resnet

DATA = normal(12, 3, 12, 12)


def calibrate(**overrides):
    return calib.calibrate(small_resnet(), DATA, refine="none", overrides=overrides)


def test_only_the_named_tensors_change_and_the_later_pattern_wins():
    plain = calibrate()
    wide = plain.with_calibrator("min-max").ranges
    changed = calibrate(**{"[xe]": "min-max", "e": np.float32([0, 2]), "h": calib.Global(3)})
    assert changed.ranges == {**plain.ranges, "x": wide["x"], "e": (0, 2), "h": (-3, 3)}


def test_an_override_outlives_a_file_and_another_calibrator(tmp_path):
    calibrate(x=(0, 1)).save(tmp_path / "file")
    again = calib.Calibration.load(tmp_path / "file").with_calibrator("global:4")
    assert (again.ranges["x"], again.ranges["e"]) == ((0, 1), (-4, 4))


def test_an_override_holds_through_a_reshape():
    model = parse(
        """(float[1, 2, 2] x) => (float[1, 4] y) {
            flat = Flatten(x)
            y = MatMul(flat, w)
        }""",
        w=np.eye(4, dtype=np.float32),
    )
    x = np.float32([[[-3, 0.2], [0.6, 9]]])
    with calib.quantize(model, calib.calibrate(model, x, overrides={"x": (0, 1)})).open() as run:
        np.testing.assert_allclose(run([x])[0], [[0, 0.2, 0.6, 1]], atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"xx": (0, 1)}, "'xx' matches no float tensor; the nearest names are 'x'"),
        ({"x": (1, 0)}, "override of 'x': 1.0 to 0.0 is not a finite, rising range"),
        ({"x": 6}, "neither a calibrator nor a pair"),
        ({"x": "widest"}, "unknown calibrator"),
    ],
)
def test_bad_overrides_are_explained(overrides, message):
    with pytest.raises(calib.OptionError, match=message):
        calibrate(**overrides)
