"""Routes, builds, runs and timings, on the double."""

import numpy as np
import onnx
import pytest

import calib
import calib.tensorrt
from calib.backends.tensorrt import TensorRTBackend
from tests.backends.tensorrt import double
from tests.backends.tensorrt.double.cuda import COPY_MS, Status
from tests.backends.tensorrt.double.engine import EXECUTE_MS
from tests.graphs import normal, parse, run, small_resnet, sqnr


def quantized(resnet, shapes=None, **options):
    model, _, calibration = resnet
    return calib.quantize(model, calibration, TensorRTBackend(**options), shapes=shapes)


def has_half_weights(model):
    return any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)


def test_the_version_picks_the_route(any_version, resnet):
    _, x, calibration = resnet
    with quantized(resnet).open() as runner:
        outputs = [runner([x[start:stop]])[0] for start, stop in ((0, 1), (1, 5), (5, 8))]
    assert 28 < sqnr(run(small_resnet(), x[:8])[0], np.concatenate(outputs)) < 70
    [build] = any_version.builds
    assert build.flags == ({"TF32"} if any_version.major == 11 else {"TF32", "INT8"})
    if any_version.major == 8:
        assert build.scales["x"] == np.float32(calibration.qparams("x", "symmetric").scale)
    else:
        assert build.scales is None


@pytest.mark.parametrize(
    ("options", "flags", "half"),
    [
        ({"precision": "fp32"}, set(), False),
        ({"precision": "fp16"}, {"TF32", "FP16"}, True),
        ({"fp16": True}, {"TF32", "FP16", "INT8"}, True),
    ],
)
def test_precision_is_a_flag_before_11_and_then_a_type(any_version, resnet, options, flags, half):
    calib.tensorrt.build_engine(resnet[0], resnet[2], **options)
    [build] = any_version.builds
    strong = any_version.major == 11
    assert build.flags == (flags & {"TF32"} if strong else flags)
    assert has_half_weights(build.model) == (half and strong)


@pytest.mark.parametrize("route", ["entropy", "minmax"])
def test_tensorrt_calibrates_by_itself(with_calibrators, resnet, route, tmp_path):
    x = resnet[1]
    result = quantized(resnet, route=route, data=iter([x[:4], x[4:8], x[8:]]))
    result.save(tmp_path / "m.onnx")
    cache = calib.tensorrt.read_cache(tmp_path / "m.onnx.cache")
    assert cache.algorithm.lower().startswith(route)
    assert cache.scales["x"] == pytest.approx(np.abs(x).max() / 127)
    assert result.integer_share is None


def test_another_process_needs_only_the_options_and_the_files(version_10, resnet):
    backend = TensorRTBackend("minmax", resnet[1], transfers=False)
    program = calib.quantize(resnet[0], resnet[2], backend)._program
    TensorRTBackend(**backend.options).open(program, None).close()
    assert len(version_10.builds[0].batches) == 2
    assert not backend.can_be_simulated


@pytest.mark.parametrize(
    ("transfers", "ms"), [(True, EXECUTE_MS + 2 * COPY_MS), (False, EXECUTE_MS)]
)
def test_events_time_the_run_with_or_without_copies(any_version, resnet, transfers, ms):
    with quantized(resnet, transfers=transfers).open() as runner:
        assert runner.time([resnet[1][:4]], 3) == [ms / 1000] * 3


def test_shapes_become_the_profile(version_10, resnet):
    x = resnet[1]
    with quantized(resnet).open() as runner, pytest.raises(calib.DataError, match="shapes="):
        runner([x])
    shapes = tuple((size, 3, 12, 12) for size in (1, 6, 10))
    with quantized(resnet, {"x": shapes}).open() as runner:
        assert runner([x])[0].shape == (10, 10)
    assert version_10.builds[-1].profile == {"x": shapes}


def test_integers_and_shapes_that_depend_on_values(any_version):
    model = parse(
        """(float[2, 4] x, int64[N] ids) => (float[2, 4] y, int64[1, ?] where, int64[N] twice) {
            y = MatMul(x, w)
            where = NonZero(ids)
            twice = Add(ids, ids)
        }""",
        w=(4, 4),
    )
    x = normal(2, 4)
    calibration = calib.calibrate(model, [[x, np.arange(3)]], refine="none")
    with calib.quantize(model, calibration, "tensorrt").open() as runner:
        for ids, expected in (([0, 7, 0], [1]), ([3, 0, 5], [0, 2]), ([0, 0, 0], [])):
            _, where, twice = runner([x, np.array(ids)])
            assert (where.tolist(), where.dtype) == ([expected], np.int64)
            assert twice.tolist() == [2 * each for each in ids]
        if any_version.major == 8:
            with pytest.raises(calib.DataError, match="int32"):
                runner([x, np.array([0, 0, 2**40])])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("parse_from_file", "cannot parse the model: UNSUPPORTED_NODE"),
        ("add_optimization_profile", "optimization profile"),
        ("set_calibration_profile", "calibration profile"),
        ("build_serialized_network", "cannot build the engine: Could not find"),
        ("deserialize_cuda_engine", "cannot load the engine"),
        ("create_execution_context", "execution context"),
        ("set_input_shape", "shape"),
        ("set_tensor_address", "address"),
        ("execute_async_v3", "cannot run the engine"),
    ],
)
def test_every_return_value_is_checked(version_10, resnet, call, message):
    version_10.failing.add(call)
    result = quantized(resnet, route="minmax", data=resnet[1])
    with pytest.raises(calib.BackendError, match=message), result.open() as runner:
        runner([resnet[1][:2]])


def test_a_full_gpu_and_a_closed_runner(version_10, resnet):
    runner = quantized(resnet).open()
    runner.close()
    version_10.gpu.full = True
    with pytest.raises(calib.BackendError, match="cudaErrorMemoryAllocation"):
        quantized(resnet).open()
    with pytest.raises(calib.BackendError, match="closed"):
        runner([resnet[1][:2]])


def test_what_is_missing_is_named(no_tensorrt, resnet):
    with pytest.raises(calib.BackendUnavailableError, match="not installed"):
        TensorRTBackend().require()
    with double.installed(gpus=0):
        with pytest.raises(calib.BackendUnavailableError, match="no NVIDIA GPU"):
            TensorRTBackend().require()
        with pytest.raises(
            calib.BackendUnavailableError, match=r"error: 35.*driver 580.*tensorrt-cu12"
        ):
            calib.tensorrt.build_engine(resnet[0], resnet[2])
    with double.installed("11.1.0"), pytest.raises(calib.BackendUnavailableError, match="<11"):
        TensorRTBackend("calibrator").require()


def test_a_simulation_does_not_saturate_without_vnni(no_tensorrt):
    """Inputs and weights at the ends of their grids overflow a 16-bit sum of two products."""
    model = parse(
        "(float[4, 64] x) => (float[4, 16] y) { y = MatMul(x, w) }", w=np.ones((64, 16), "f4")
    )
    x, backend = np.ones((4, 64), "f4"), TensorRTBackend()
    program = calib.quantize(model, calib.calibrate(model, [x], refine="none"), backend)._program
    with backend.stand_in().open(program, 1) as runner:
        np.testing.assert_allclose(runner([x])[0], 64, rtol=0.01)


def test_a_driver_before_580_is_named(version_10, monkeypatch):
    monkeypatch.setattr(version_10.gpu, "cudaGetDeviceCount", lambda: (Status(35), None))
    with pytest.raises(calib.BackendUnavailableError, match=r"driver 580.*cuda-bindings<13"):
        TensorRTBackend().require()


def test_saving_needs_no_tensorrt(no_tensorrt, resnet, tmp_path):
    _, x, calibration = resnet
    [wanted] = run(small_resnet(), x)
    quantized(resnet, fp16=True).save(tmp_path / "half.onnx")
    assert has_half_weights(onnx.load(tmp_path / "half.onnx"))
    assert 28 < sqnr(wanted, run(tmp_path / "half.onnx", x)[0]) < 70

    with pytest.warns(calib.CalibWarning, match="written for TensorRT 10"):
        quantized(resnet, route="calibrator").save(tmp_path / "float.onnx")
    assert calib.tensorrt.read_cache(tmp_path / "float.onnx.cache").version == "101601"
    quantized(resnet, route="calibrator", version="8.6.1").save(tmp_path / "float.onnx")
    assert calib.tensorrt.read_cache(tmp_path / "float.onnx.cache").version == "8601"
    assert sqnr(wanted, run(tmp_path / "float.onnx", x)[0]) > 100
    scales = calib.tensorrt.read_cache(tmp_path / "float.onnx.cache").scales
    assert scales["x"] == np.float32(calibration.qparams("x", "symmetric").scale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"route": "implicit"}, "unknown route"),
        ({"route": "entropy"}, "needs data"),
        ({"data": []}, "only for"),
        ({"precision": "int4"}, "unknown precision"),
    ],
)
def test_bad_options(version_10, resnet, options, message):
    with pytest.raises(calib.OptionError, match=message):
        calib.tensorrt.build_engine(resnet[0], resnet[2], **options)
