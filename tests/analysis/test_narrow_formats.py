"""What the tools around a plan make of 4 bits and of fp8."""

import pytest

import calib
from tests.graphs import normal, parse

MODEL = parse(
    """(float[N, 64] x) => (float[N, 10] y) {
        [first] a = MatMul(x, one)
        b = Relu(a)
        [second] y = MatMul(b, two)
    }""",
    one=(64, 64),
    two=(64, 10),
)
DATA, OTHER = normal(64, 64), normal(64, 64, seed=1)


@pytest.fixture(scope="module")
def calibration():
    return calib.calibrate(MODEL, DATA, formats={"first": "w4a8"}, min_sqnr_db=10)


@pytest.mark.parametrize("floor", [5, 45])
@pytest.mark.filterwarnings("ignore::calib.CalibWarning")
def test_auto_never_chooses_them(floor):
    calibration = calib.calibrate(MODEL, DATA, min_sqnr_db=floor)
    for backend in ("onnxruntime", "openvino", "tvm", "tensorrt"):
        assert not any(x.startswith(("w4", "fp8")) for x in calibration.plan(MODEL, backend).shares)


def test_inspect_measures_a_layer_in_4_bits_as_it_is(calibration):
    found = calib.inspect(MODEL, calibration, OTHER)
    first, second = found.layers
    assert (first.format, second.format) == ("w4a8", "w8a8")
    assert 15 < first.sqnr_db < 25 < second.sqnr_db
    assert "one layer in w4a8 or w8a8" in str(found)


@pytest.mark.slow
def test_tune_gives_up_4_bits_for_a_budget(calibration):
    tuning = calib.tune(MODEL, calibration, OTHER, min_sqnr_db=28, threads=1)
    assert tuning.passed
    assert tuning.plan.formats["first"].startswith("w8")


def test_a_list_of_8_bit_scales_refuses_them(calibration):
    with pytest.raises(calib.OptionError, match="'w4a8' was asked for"):
        calibration.scales(MODEL)


def test_calibrate_measures_fp8():
    """ONNX Runtime's optimiser would leave no signal at all."""
    assert 22 < calib.calibrate(MODEL, DATA, formats="fp8").sqnr_db < 30
