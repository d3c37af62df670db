"""`fp8` and `w4`: what the files compute, and that the real TensorRT-RTX builds them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import calib
import calib.tensorrt
from calib.calibrators import Percentile
from tests.backends.tensorrt import double
from tests.graphs import normal, parse, run, small_resnet, sqnr

X = normal(32, 5, 64)
X[0, 0, 0] = 40  # A method for integers would clip this.
W = normal(64, 48, seed=1, scale=0.1)
# 32 divides the width of the first layer, and not that of the second.
MLP = parse(
    """(float[N, 5, 64] x) => (float[N, 5, 48] h, float[N, 10] y) {
        [first] h = MatMul(x, w)
        r = Relu(h)
        f = Flatten(r)
        [second] y = Gemm<transB = 1>(f, v, b)
    }""",
    w=W,
    v=(10, 240),
    b=(10,),
)


@pytest.fixture(scope="module", params=["fp8", "w4"])
def named(request):
    return request.param, calib.calibrate(MLP, X, formats=request.param, min_sqnr_db=10)


def saved(model, calibration, folder, **options):
    calib.quantize(model, calibration, calib.backend("tensorrt", **options)).save(folder / "m.onnx")
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    return onnx.load(folder / "m.onnx")


def in_e4m3(x, axis=None):
    scale = np.abs(x).max(axis) / np.float32(448)
    return (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale


@pytest.mark.parametrize("fp16", [False, True])
def test_rtx_builds_the_saved_file(rtx, named, tmp_path, fp16):
    format, calibration = named
    assert set(calibration.plan(MLP, "tensorrt").formats.values()) == {format}
    model = saved(MLP, calibration, tmp_path, fp16=fp16)
    stored = {"fp8": onnx.TensorProto.FLOAT8E4M3FN, "w4": onnx.TensorProto.INT4}[format]
    types = {tensor.data_type for tensor in model.graph.initializer}
    assert stored in types
    assert onnx.TensorProto.INT8 not in types
    assert (onnx.TensorProto.FLOAT16 in types) == fp16
    assert len(calib.tensorrt.build_engine(MLP, calibration, fp16=fp16)) > 1000


def test_rtx_builds_convolutions_in_fp8(rtx):
    model = parse(
        """(float[N, 3, 8, 8] x) => (float[N, 4, 12, 12] y) {
            a = Conv(x, w)
            b = Conv<group = 8, pads = [1, 1, 1, 1]>(a, d)
            y = ConvTranspose<strides = [2, 2]>(b, t)
        }""",
        w=(8, 3, 3, 3),
        d=(8, 1, 3, 3),
        t=(8, 4, 2, 2),
    )
    calibration = calib.calibrate(model, normal(16, 3, 8, 8), formats="fp8")
    assert list(calibration.plan(model, "tensorrt").formats.values()) == ["fp8"] * 3
    assert len(calib.tensorrt.build_engine(model, calibration)) > 1000


def test_fp8_is_true_e4m3_of_unclipped_inputs_and_the_float_weights(no_tensorrt, tmp_path):
    calibration = calib.calibrate(MLP, X, formats="fp8", refine="none", calibrator=Percentile(99))
    assert calibration.ranges["x"][1] < 20
    hidden, output = run(saved(MLP, calibration, tmp_path), X)
    np.testing.assert_allclose(hidden, in_e4m3(X) @ in_e4m3(W, 0), atol=1e-5)

    report = calib.compare(MLP, calibration, X, backends=["tensorrt"])
    [row] = [x for x in report.rows if x.backend == "tensorrt" and x.precision == "int8"]
    worst = min(map(sqnr, run(MLP, X), (hidden, output)))
    assert (row.status, row.sqnr_db) == ("simulated", pytest.approx(worst, abs=0.1))


def test_fp8_does_not_inherit_weights_that_were_rounded_for_int8(no_tensorrt, tmp_path):
    model, x = small_resnet(), normal(32, 3, 12, 12)
    calibration = calib.calibrate(model, x, refine="best")
    assert calibration.adjustments.roundings
    plan = calibration.plan(model, "tensorrt").with_formats("fp8")
    calib.quantize(model, calibration, plan=plan).save(tmp_path / "m.onnx")
    unrounded = calibration.adjusted(model).onnx.graph.initializers
    found = {x.name: x for x in onnx.load(tmp_path / "m.onnx").graph.initializer}
    shared = found.keys() & unrounded.keys()
    assert len(shared) >= 7
    for name in shared:
        wanted = unrounded[name].const_value.numpy()
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(found[name]), wanted)


@pytest.mark.parametrize("fp16", [False, True])
def test_version_10_builds_them_strongly_typed(version_10, named, fp16):
    backend = calib.backend("tensorrt", fp16=fp16)
    with calib.quantize(MLP, named[1], backend).open() as runner:
        assert sqnr(run(MLP, X[:8])[1], runner([X[:8]])[1]) > 15
    assert version_10.builds[-1].flags <= {"TF32"}


def test_version_8_is_refused(named):
    with double.installed(double.VERSIONS[0]), pytest.raises(calib.CalibError) as refusal:
        calib.tensorrt.build_engine(MLP, named[1], route="explicit")
    assert f"has no {named[0]}; use TensorRT 10" in str(refusal.value)


@pytest.mark.parametrize(
    "use",
    [
        lambda c, path: calib.tensorrt.write_cache(c, path, version="10.3.0"),
        lambda c, path: calib.tensorrt.write_model(MLP, c, path),
        lambda c, path: calib.tensorrt.calibrator(MLP, c),
        lambda c, path: calib.tensorrt.build_engine(MLP, c, path, route="calibrator"),
        lambda c, path: calib.tensorrt.build_engine(MLP, c, path, route="entropy", data=X),
    ],
)
def test_caches_and_calibrators_refuse_them(version_10, named, tmp_path, use):
    with pytest.raises(calib.OptionError, match=named[0]):
        use(named[1], tmp_path / "file")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("backend", "format", "message"),
    [
        ("onnxruntime", "fp8", "choose from .*w8a8"),
        ("openvino", "fp8", "choose from .*w8a8"),
        ("tvm", "fp8", "choose from .*w8a8"),
        ("relay", "fp8", "choose from .*w8a8"),
        ("tensorrt", "w4a8", "only by float inputs"),
    ],
)
def test_a_backend_without_the_format_says_so(resnet, backend, format, message):
    plan = resnet[2].plan(resnet[0], backend)
    with pytest.raises(calib.OptionError, match=f"has no format '{format}'.*{message}"):
        plan.with_formats(format)


def test_rtx_builds_a_decoders_own_operators_beside_fp8(rtx):
    model = parse(
        """(float[N, 4, T, 8] x, float[N, 2, T, 8] k, float[N, 2, P, 8] past)
            => (float[N, 4, T, 8] y, float[N, 2, ?, 8] keys, float[N, 2, ?, 8] values) {
            n = RMSNormalization(x, gains)
            q = MatMul(n, w)
            y, keys, values = Attention<is_causal = 1>(q, k, k, "", past, past)
        }""",
        opset=23,
        gains=(8,),
        w=(8, 8),
    )
    data = [
        {"x": normal(2, 4, n, 8), "k": normal(2, 2, n, 8), "past": normal(2, 2, 3, 8)}
        for n in (1, 4)
    ]
    calibration = calib.calibrate(model, data, formats="fp8")
    assert len(calib.tensorrt.build_engine(model, calibration)) > 1000
