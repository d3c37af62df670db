import numpy as np
import pytest

import calib
from calib.formats.format import INT8_WEIGHTS
from calib.graph.rules import as_layer
from calib.refine import matrices, rounding
from tests.backends.checks import one_layer
from tests.graphs import normal, parse, run, sqnr
from tests.refine.models import adjusted_output, correlated, uneven

WEIGHTS, X = normal(96, 16), correlated(512, 96)
GEMM = parse("(float[N, 96] x) => (float[N, 16] y) { [layer] y = Gemm(x, w) }", w=WEIGHTS)
ENCODING = calib.Encoding.of_weights(INT8_WEIGHTS, WEIGHTS, 1)
SCALES, NEAREST = ENCODING.scale, ENCODING.restore(ENCODING.round(WEIGHTS))


@pytest.mark.parametrize(
    ("op", "x", "w", "attributes"),
    [
        ("Conv", (2, 6, 9, 7), (9, 2, 3, 3), "<group = 3, strides = [2, 1]>"),
        ("Conv", (2, 5, 9, 7), (5, 1, 3, 3), "<group = 5, pads = [1, 0, 1, 2]>"),
        ("Conv", (1, 3, 9, 9), (4, 3, 3, 2), "<dilations = [2, 3]>"),
        ("Conv", (1, 3, 8, 7), (4, 3, 3, 3), '<auto_pad = "SAME_LOWER", strides = [2, 2]>'),
        ("Conv", (2, 3, 11), (7, 3, 3), ""),
        ("Conv", (1, 2, 4, 4, 4), (3, 2, 2, 2, 2), ""),
        ("Gemm", (3, 5), (4, 5), "<transB = 1>"),
        ("MatMul", (2, 3, 5), (5, 4), ""),
    ],
)
def test_patches_times_matrices_is_the_layer(op, x, w, attributes):
    model, x = one_layer(op, x, normal(*w), attributes), normal(*x)
    layer = as_layer(calib.load_model(model).onnx.graph[-1])
    patches = matrices.patches(layer, x, 10**6, None)
    product = patches @ matrices.as_matrices(layer, layer.weights).swapaxes(1, 2)
    wanted = np.moveaxis(run(model, x)[0], 1 if op == "Conv" else -1, -1).reshape(
        -1, layer.channels
    )
    np.testing.assert_allclose(product.swapaxes(0, 1).reshape(wanted.shape), wanted, atol=1e-4)
    total, count = matrices.patch_sum(layer, x)
    np.testing.assert_allclose(total / count, patches.mean(axis=1, keepdims=True), atol=1e-5)


def test_bias_correction_is_the_mean_error_of_the_nearest_weights():
    refined = calib.calibrate(GEMM, X[:7], refine="bias-correction")
    wanted = (X[:7] @ (WEIGHTS - NEAREST)).mean(axis=0)
    np.testing.assert_allclose(
        refined.adjustments.roundings[INT8_WEIGHTS]["layer"].bias_shift, wanted, atol=1e-5
    )


def test_compensated_rounding_beats_the_nearest_on_unseen_data(tmp_path):
    refined, unseen = calib.calibrate(GEMM, X, refine="best"), correlated(64, 96, seed=5)
    wanted = unseen @ WEIGHTS
    corrected = unseen @ NEAREST + (X @ (WEIGHTS - NEAREST)).mean(axis=0)
    got = adjusted_output(GEMM, refined, unseen, tmp_path, rounded=True)
    assert sqnr(wanted, got) > sqnr(wanted, corrected) + 8


def test_small_layers_are_compensated_by_default_after_their_gains(tmp_path):
    loudness = uneven(96)
    model = parse(
        "(float[N, 96] x) => (float[N, 16] y) { a = Mul(x, loudness) y = Gemm(a, w) }",
        loudness=loudness,
        w=WEIGHTS / loudness[:, None],
    )
    unseen = correlated(64, 96, seed=5)
    nearest, default = (
        sqnr(unseen @ WEIGHTS, adjusted_output(model, each, unseen, tmp_path, rounded=True))
        for each in (
            calib.calibrate(model, X, refine=["smoothing", "bias-correction"]),
            calib.calibrate(model, X),
        )
    )
    assert default > nearest + 6


def test_any_tool_that_rounds_the_refined_weights_gets_the_same_integers():
    refined = calib.calibrate(GEMM, X, refine="compensated-rounding")
    weights = as_layer(refined.adjusted(GEMM, rounded=True).onnx.graph[-1]).weights
    again = calib.Encoding.of_weights(INT8_WEIGHTS, weights, 1).round(weights)
    assert (again == refined.adjustments.roundings[INT8_WEIGHTS]["layer"].integers).all()
    assert (again != ENCODING.round(WEIGHTS)).any()


def test_several_runs_of_the_data_round_as_one_does(monkeypatch):
    model = parse(
        "(float[N, 96] x) => (float[N, 4] y) { a = Gemm(x, w) y = Gemm(a, v) }",
        w=WEIGHTS,
        v=(16, 4),
    )
    once = calib.calibrate(model, X, refine="compensated-rounding").adjustments.roundings[
        INT8_WEIGHTS
    ]
    monkeypatch.setattr(rounding, "_BYTES_AT_ONCE", 1)
    twice = calib.calibrate(model, X, refine="compensated-rounding").adjustments.roundings[
        INT8_WEIGHTS
    ]
    assert len(once) == 2
    assert all((once[name].integers == twice[name].integers).all() for name in once)


def test_a_layer_that_stays_float_keeps_its_weights_and_bias():
    model = parse(
        """(float[N, 96] x) => (float[N, 16] y, float[N, 16] z) {
            [kept] y = Gemm(x, w, b)
            negated = Neg(x)
            z = Gemm(negated, w, b)
        }""",
        w=WEIGHTS,
        b=(16,),
    )
    refined = calib.calibrate(model, X, refine="best", exclude=["kept"])
    with calib.quantize(model, refined).open() as quantized:
        kept, rounded = quantized([X])
    assert sqnr(run(model, X)[0], kept) > 100 > sqnr(run(model, X)[1], rounded) > 35
