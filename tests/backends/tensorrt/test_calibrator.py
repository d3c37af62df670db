"""The INT8 calibrator in a user's own build script, on the double."""

import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import calib
import calib.tensorrt
from calib.data import Recording
from tests.backends.tensorrt import double
from tests.graphs import normal, parse, small_resnet

EXAMPLE = Path(__file__).parents[3] / "examples" / "tensorrt_calibrator.py"


@pytest.fixture
def build(tmp_path):
    def build(seen, model, calibrator):
        trt = seen.trt
        onnx.save(model, tmp_path / "model.onnx")
        builder = trt.Builder(trt.Logger())
        network, config = builder.create_network(1), builder.create_builder_config()
        assert trt.OnnxParser(network, None).parse_from_file(str(tmp_path / "model.onnx"))
        profile = builder.create_optimization_profile()
        for tensor in network.inputs:
            profile.set_shape(tensor.name, *[np.abs(tensor.shape)] * 3)
        config.add_optimization_profile(profile)
        calibrator.attach(builder, network, config)
        with calibrator:
            assert builder.build_serialized_network(network, config) is not None
        return seen.builds[-1]

    return build


@pytest.mark.parametrize("algorithm", ["entropy", "minmax"])
def test_it_serves_our_scales(with_calibrators, build, resnet, algorithm):
    model, _, calibration = resnet
    calibrator = calib.tensorrt.calibrator(model, calibration, algorithm=algorithm)
    built = build(with_calibrators, small_resnet(), calibrator)
    assert built.batches == []
    for name in ("x", "c", "e"):
        assert built.scales[name] == np.float32(calibration.qparams(name, "symmetric").scale)


def test_a_cache_that_is_passed_over_is_an_error(version_10, build, resnet):
    version_10.failing.add("read_calibration_cache")
    with pytest.raises(calib.BackendError, match="passed over"):
        build(version_10, small_resnet(), calib.tensorrt.calibrator(resnet[0], resnet[2]))


@pytest.mark.parametrize("batch", ["N", 4])
def test_every_sample_is_streamed_in_every_build(with_calibrators, build, tmp_path, batch):
    model, x, cache = small_resnet(batch), normal(11, 3, 12, 12), tmp_path / "scales.cache"
    x[10] *= 9
    cache.write_text("a stale cache")
    once = iter([x[:4].astype(np.float64), x[4:7], x[7:]])
    calibrator = calib.tensorrt.calibrator(model, once, cache=cache)
    for _ in range(2):
        streamed = [feed["x"] for feed in build(with_calibrators, model, calibrator).batches]
        np.testing.assert_array_equal(np.concatenate(streamed), x[[*range(11), 8]])
    assert calib.tensorrt.read_cache(cache).scales["x"] == pytest.approx(np.abs(x).max() / 127)


def test_inputs_go_by_name_in_the_types_that_tensorrt_reads(with_calibrators, build):
    model = parse(
        """(float16[N, 4] x, int64[N, 4] ids) => (float16[N, 4] y, int64[N, 4] z) {
            y = Relu(x)
            z = Neg(ids)
        }"""
    )
    data = {"ids": np.arange(8).reshape(2, 4), "x": normal(2, 4).astype(np.float16)}
    [feed] = build(with_calibrators, model, calib.tensorrt.calibrator(model, data)).batches
    for name, array in data.items():
        np.testing.assert_array_equal(feed[name], array)


def fail():
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("mishap", "error"),
    [(fail, OSError), (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt)],
)
def test_a_mishap_on_batch_3_is_raised_and_no_cache_is_written(
    with_calibrators, build, resnet, tmp_path, monkeypatch, mishap, error
):
    cache = tmp_path / "scales.cache"
    cache.write_text("earlier")
    loader = calib.as_loader(resnet[1], batch_size=2)
    calibrator = calib.tensorrt.calibrator(resnet[0], loader, cache=cache)
    replay = Recording.__iter__

    def faulty(recording):
        for number, batch in enumerate(replay(recording), start=1):
            if number == 3:
                mishap()
            yield batch

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Recording, "__iter__", faulty)
        build(with_calibrators, small_resnet(), calibrator)
    assert cache.read_text() == "earlier"
    assert with_calibrators.swallowed == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert len(build(with_calibrators, small_resnet(), calibrator).batches) == 5


def test_what_does_not_fit_is_refused_before_any_pointer(version_10, build, resnet):
    model, x, calibration = resnet
    with pytest.raises(calib.DataError, match="NHWC"):
        calib.tensorrt.calibrator(model, x.transpose(0, 2, 3, 1))
    with pytest.raises(calib.DataError, match=r"float32\[16, 3, 12, 12\], but the batches"):
        build(version_10, small_resnet(16), calib.tensorrt.calibrator(model, x))
    other = parse("(float[N, L] tokens) => (float[N, L] y) { y = Relu(tokens) }")
    with pytest.raises(calib.DataError, match="one shape"):
        calib.tensorrt.calibrator(other, [normal(1, 3), normal(1, 7)])
    with pytest.raises(calib.ModelError, match="tokens"):
        build(version_10, other, calib.tensorrt.calibrator(model, calibration))
    with pytest.raises(calib.CalibrationError, match="another model"):
        calib.tensorrt.calibrator(other, calibration)
    assert version_10.builds == []


def run_example(tmp_path, monkeypatch, x):
    onnx.save(small_resnet(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "model.onnx", "x.npy", "model.engine"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_example_feeds_average_max_scales(with_calibrators, tmp_path, monkeypatch):
    x = np.abs(normal(12, 3, 12, 12))
    run_example(tmp_path, monkeypatch, x)
    average = (8 * x[:8].max() + 4 * x[8:].max()) / 12
    assert with_calibrators.builds[0].scales["x"] == pytest.approx(average / 127)
    assert (tmp_path / "model.engine").read_bytes() == b"engine 0"


@pytest.mark.parametrize(
    ("version", "gpus", "message"), [("11.1.0", 1, "tensorrt<11"), ("10.3.0", 0, "NVIDIA GPU")]
)
def test_the_example_says_what_is_missing(tmp_path, monkeypatch, version, gpus, message):
    with double.installed(version, gpus=gpus), pytest.raises(SystemExit, match=message):
        run_example(tmp_path, monkeypatch, normal(2, 3, 12, 12))
