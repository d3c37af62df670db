"""ONNX and OpenVINO files are right with VNNI and without it, unless a target chooses one."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import calib
from calib.backends import onnxruntime
from calib.formats.format import INT8_WEIGHTS
from calib.interface.lookup import check_target
from tests.backends.checks import one_layer, saved_run
from tests.graphs import normal, parse, run, sqnr

RUNTIMES = pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
UNIT = np.random.default_rng(0).random
TWO_CONVS = parse(
    """(float[N, 16, 8, 8] x) => (float[N, 16, 4, 4] y) {
        a = Conv(x, w, b)
        c = Relu(a)
        y = Conv(c, v, b)
    }""",
    w=(16, 16, 3, 3),
    v=(16, 16, 3, 3),
    b=(16,),
)
IMAGES = UNIT((96, 16, 8, 8), np.float32)


def stored_weights(quantized):
    [weights] = (
        onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load(quantized._program.graph).graph.initializer
        if tensor.name == "layer_weight_quantized"
    )
    return weights


def exact_sqnr(model, quantized, x):
    """What a CPU with VNNI gives, whose sums are exact, as those of the literal graph are."""
    return sqnr(run(model, x)[0], run(quantized._program.graph, x)[0])


@RUNTIMES
@pytest.mark.parametrize(
    ("op", "x", "w", "attributes"),
    [
        ("Conv", (1, 8, 5, 5), (16, 8, 3, 3), ""),
        ("Conv", (1, 3, 6, 6), (16, 3, 3, 3), ""),
        ("Conv", (1, 1, 6, 6), (8, 1, 3, 3), ""),
        ("Conv", (1, 6, 5, 5), (8, 6, 2, 3), ""),
        ("Conv", (1, 7, 5, 5), (8, 7, 1, 1), ""),
        ("Conv", (1, 10, 5, 5), (6, 5, 3, 3), "<group = 2>"),
        ("Conv", (1, 4, 5, 5), (8, 1, 3, 3), "<group = 4>"),
        ("Conv", (1, 5, 5, 5), (5, 1, 3, 3), "<group = 5>"),
        ("Conv", (1, 5, 9), (4, 5, 3), ""),
        ("Conv", (1, 4, 3, 3, 3), (4, 4, 2, 2, 2), ""),
        ("MatMul", (2, 301), (301, 220), ""),
        ("Gemm", (2, 302), (220, 302), "<transB = 1>"),
    ],
)
def test_the_loudest_input_overflows_no_sum(runtime, op, x, w, attributes):
    """A third of the weights are the largest, so a pair that was overlooked would overflow."""
    weights = np.float32(UNIT(w) < 1 / 3)
    model, x = one_layer(op, x, weights, attributes), np.ones(x, np.float32)
    quantized = calib.quantize(model, calib.calibrate(model, x, refine="none"), runtime)
    assert sqnr(run(quantized._program.graph, x)[0], saved_run(quantized, runtime, x)[0]) > 45


@pytest.mark.parametrize("refine", ["none", "fast", "best"])
@pytest.mark.parametrize("channels", [3, 6])
def test_no_pair_of_stored_weights_is_too_large(refine, channels):
    """This holds the file to the rule on any machine, with VNNI too."""
    model = one_layer("Conv", (1, channels, 8, 8), np.abs(normal(32, channels, 3, 3)))
    x = UNIT((8, channels, 1, 1), np.float32) + UNIT((8, channels, 8, 8), np.float32) / 8
    calibration = calib.calibrate(model, x, refine=refine)

    def largest_pair(target):
        weights = stored_weights(calib.quantize(model, calibration, "openvino", target=target))
        rows = weights.transpose(0, 2, 3, 1).reshape(32, -1).astype(int)
        return np.abs(rows[:, :-1] + rows[:, 1:])[:, :: 2 - channels % 2].max()

    assert [largest_pair(target) for target in (None, "portable", "avx2")] == [128] * 3
    assert largest_pair("avx512-vnni") > 200


@pytest.mark.parametrize(("runtime", "cost"), [("onnxruntime", 1), ("openvino", 1.7)])
def test_a_file_for_any_cpu_is_as_accurate_here_as_with_vnni(runtime, cost):
    """Random weights have no outliers, so limiting their pairs costs more than in a real model."""
    calibration, x = calib.calibrate(TWO_CONVS, IMAGES[:64]), IMAGES[64:]
    anywhere = calib.quantize(TWO_CONVS, calibration, runtime)
    for_vnni = calib.quantize(TWO_CONVS, calibration, runtime, target="avx512-vnni")
    here = sqnr(run(TWO_CONVS, x)[0], saved_run(anywhere, runtime, x)[0])
    assert here == pytest.approx(exact_sqnr(TWO_CONVS, anywhere, x), abs=0.1)
    assert here > exact_sqnr(TWO_CONVS, for_vnni, x) - cost


def test_refinement_gains_as_much_on_limited_pairs():
    model = parse(
        "(float[N, 256] x) => (float[N, 64] y) { y = Gemm(x, w, b) }", w=(256, 64), b=(64,)
    )
    x = 1 + UNIT((1024, 256), np.float32)

    def score(refine):
        calibration = calib.calibrate(model, x[64:], refine=refine)
        quantized = calib.quantize(model, calibration, "openvino", target="avx2")
        return sqnr(run(model, x[:64])[0], saved_run(quantized, "openvino", x[:64])[0])

    assert min(score("fast"), score("best")) > score("none") + 10


def test_a_calibration_refined_only_for_whole_weights_keeps_them():
    """Version 1 files are such."""
    calibration, x = calib.calibrate(TWO_CONVS, IMAGES[:64], refine="best"), IMAGES[64:]
    roundings = {INT8_WEIGHTS: calibration.adjustments.rounded(INT8_WEIGHTS)}
    old = replace(calibration, adjustments=replace(calibration.adjustments, roundings=roundings))
    whole = calib.quantize(TWO_CONVS, calibration, target="avx512-vnni")
    [got] = saved_run(calib.quantize(TWO_CONVS, old), "onnxruntime", x)
    assert sqnr(run(whole._program.graph, x)[0], got) > 55
    with pytest.warns(calib.CalibWarning, match="calibrate again, or give a target"):
        calib.quantize(TWO_CONVS, old, "openvino")


def test_a_model_for_vnni_does_not_open_where_it_would_overflow(monkeypatch, tmp_path):
    monkeypatch.setattr(onnxruntime, "int8_weights_saturate", lambda: True)
    calibration = calib.calibrate(TWO_CONVS, IMAGES[:4])
    quantized = calib.quantize(TWO_CONVS, calibration, target="avx-vnni")
    with pytest.raises(calib.BackendUnavailableError, match="no VNNI"):
        quantized.open()
    quantized.save(tmp_path / "model.onnx")
    assert sqnr(run(TWO_CONVS, IMAGES[:4])[0], run(tmp_path / "model.onnx", IMAGES[:4])[0]) > 30


def test_a_target_needs_only_one_backend_that_knows_it():
    tensorrt, tvm = map(calib.backend, ("tensorrt", "tvm"))
    check_target([tensorrt, tvm], "avx2")
    assert (tensorrt.own_target("avx2"), tvm.own_target("avx2")) == (None, "avx2")
    with pytest.raises(calib.OptionError, match="'avx3' for tensorrt or tvm; choose from avx512"):
        check_target([tensorrt, tvm], "avx3")
