"""What would overflow or underflow in FP16 stays float32. Every figure here is in true FP16."""

import numpy as np
import onnx
import pytest

import calib
import calib.tensorrt
from calib.backends.tensorrt import TensorRTBackend, precision
from tests.backends.tensorrt.double.engine import run_in_its_types
from tests.graphs import normal, parse, run, small_resnet, sqnr

RMS_NORM = """
    squares = Pow(x, two)
    mean = ReduceMean<axes = [-1]>(squares)
    padded = Add(mean, epsilon)
    root = Sqrt(padded)
    h = Div(x, root)"""
MASKED = """
    hidden = Less(x, floor)
    mask = Where(hidden, lowest, zero)
    logits = Add(x, mask)
    h = Softmax(logits)"""
X = normal(8, 64)
QUIET = X * np.float32([[1], [1e-4]] * 4)
# The nodes that compute `h` from `x`, the calibration's data, and the data of the test.
CASES = {
    "squares": (RMS_NORM, 160 * X, 160 * X),
    "the sum in a mean": (RMS_NORM, 40 + X, 40 + X),
    "quiet rows": (RMS_NORM, QUIET, QUIET),
    "an epsilon, for rows of zeros": (RMS_NORM, X, X * (QUIET == X)),
    "a mask that the calibration never used": (MASKED, X, np.where(QUIET == X, X, X - 20)),
    "inside an operator": ("n = ReduceL2<axes = [-1]>(x)\n h = Div(x, n)", 90 * X, 90 * X),
    "a tiny tensor": ("s = Mul(x, tiny)\n h = Div(s, tiny)", X, X),
    "an offset": ("m = ReduceMax<axes = [-1]>(x)\n h = Sub(x, m)", 3000 + X, 3000 + X),
    "angles": ("a = Mul(x, two)\n h = Sin(a)", 1000 * X, 1000 * X),
    "whole numbers": ("a = Abs(x)\n f = Floor(a)\n h = Mod<fmod = 1>(f, two)", 2e3 * X, 2e3 * X),
}
CONSTANTS = {"two": 2, "epsilon": 1e-12, "floor": -10, "lowest": -3e38, "zero": 0, "tiny": 1e-8}


def case(name):
    nodes, seen, x = CASES[name]
    constants = {key: np.float32(value) for key, value in CONSTANTS.items() if key in nodes}
    model = parse(
        f"(float[8, 64] x) => (float[8, 16] y) {{ {nodes}\n [layer] y = MatMul(h, w) }}",
        w=(64, 16),
        **constants,
    )
    return model, calib.calibrate(model, [seen], calibrator="min-max"), x


@pytest.fixture(scope="module")
def rms_norm():
    return case("squares")


@pytest.fixture
def nothing_kept(monkeypatch):
    return lambda: monkeypatch.setattr(precision, "float32_nodes", lambda *arguments: set())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_the_saved_file_is_right_in_true_fp16(no_tensorrt, nothing_kept, tmp_path, name):
    model, calibration, x = case(name)

    def saved_sqnr():
        calib.quantize(model, calibration, TensorRTBackend(fp16=True)).save(tmp_path / "m.onnx")
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        return sqnr(run(model, x)[0], run_in_its_types(onnx.load(tmp_path / "m.onnx"), x)[0])

    assert saved_sqnr() > 30
    nothing_kept()
    assert not saved_sqnr() > 15


@pytest.mark.parametrize("route", [None, "explicit"])
def test_every_version_keeps_the_norm_in_float32(any_version, rms_norm, route):
    model, calibration, x = rms_norm
    with calib.quantize(model, calibration, TensorRTBackend(route, fp16=True)).open() as runner:
        assert sqnr(run(model, x)[0], runner([x])[0]) > 35
    by_flag = {"TF32", "INT8", "FP16", "OBEY_PRECISION_CONSTRAINTS"}
    assert any_version.builds[-1].flags == (by_flag if any_version.major == 8 else {"TF32"})


def test_the_fp16_precision_keeps_it_too_and_the_rest_is_half(any_version, rms_norm):
    model, calibration, x = rms_norm
    calib.tensorrt.build_engine(model, calibration, precision="fp16")
    built = any_version.builds[-1].model
    assert 55 < sqnr(run(model, x)[0], run_in_its_types(built, x)[0]) < 90


@pytest.mark.parametrize("route", ["calibrator", "minmax"])
def test_a_calibrator_binds_the_builder_and_cannot_be_saved(version_10, rms_norm, route, tmp_path):
    model, calibration, x = rms_norm
    backend = TensorRTBackend(route, [x] if route == "minmax" else None, fp16=True)
    quantized = calib.quantize(model, calibration, backend)
    with quantized.open() as runner:
        assert sqnr(run(model, x)[0], runner([x])[0]) > 35
    with pytest.raises(calib.OptionError, match="FP16 would spoil nodes such as"):
        quantized.save(tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("route", ["explicit", "calibrator"])
@pytest.mark.parametrize("name", ["squares", "the sum in a mean"])
def test_a_simulation_shows_what_fp16_loses(no_tensorrt, nothing_kept, route, name):
    model, calibration, x = case(name)
    backend = TensorRTBackend(route, fp16=True)

    def simulated_sqnr():
        program = calib.quantize(model, calibration, backend)._program
        with backend.stand_in().open(program, 1) as runner:
            return sqnr(run(model, x)[0], runner([x])[0])

    assert simulated_sqnr() > 35
    nothing_kept()
    assert not simulated_sqnr() > 5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_compare_simulates_in_true_fp16(no_tensorrt, rms_norm, nothing_kept):
    model, calibration, x = rms_norm
    nothing_kept()
    backends = [TensorRTBackend(fp16=True)]
    [row] = calib.compare(model, calibration, [x], backends=backends, precisions="int8").rows
    assert (row.status, row.passed) == ("simulated", False)


def test_an_ordinary_model_is_all_half_with_positive_scales(no_tensorrt, tmp_path):
    model, x = small_resnet(), normal(4, 3, 12, 12)
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
    weights[0] *= 1e-9
    model.graph.initializer[0].raw_data = weights.tobytes()
    calibration = calib.calibrate(model, x, calibrator="min-max", refine="none")
    calib.quantize(model, calibration, TensorRTBackend(fp16=True)).save(tmp_path / "m.onnx")

    half = onnx.load(tmp_path / "m.onnx")
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in half.graph.initializer}
    scales = [constants[n.input[1]] for n in half.graph.node if n.op_type == "QuantizeLinear"]
    assert all(scale.dtype == np.float16 and (scale > 0).all() for scale in scales)
    assert [node.op_type for node in half.graph.node].count("Cast") == 2
    [got] = run(half, x)
    assert got.dtype == np.float32
    assert sqnr(run(model, x)[0], got) > 28


def test_tensorrt_builds_float32_islands(rtx, rms_norm):
    assert len(calib.tensorrt.build_engine(*rms_norm[:2], fp16=True)) > 1000
