import numpy as np
import onnx_ir as ir
import pytest

import calib
from tests.graphs import normal, parse, run, sqnr
from tests.refine.models import operators, uneven, written

X, UNSEEN = normal(32, 8, 16), normal(8, 8, 16, seed=1)
SILU, RELU6 = "s = Sigmoid(a) b = Mul(a, s)", "b = Clip(a, zero, six)"
ONLY_DEPTHWISE = {"*": "float", "depthwise": "w8a8"}


def block(activation, outputs=8, last="y = Identity(c)"):
    """Two of the channels are loud, and the depthwise weights make up for it."""
    return parse(
        f"""(float[N, 8, 16] x) => (float[N, {outputs}, 16] y) {{
            a = Conv(x, w1)
            {activation}
            [depthwise] c = Conv<pads = [1, 1], group = 8>(b, w2)
            {last}
        }}""",
        w1=normal(8, 8, 1, scale=0.04) * uneven(8, 1, 1),
        w2=normal(outputs, 1, 3) * 30 / uneven(8, 1, 1).repeat(outputs // 8, axis=0),
        zero=np.float32(0),
        six=np.float32(6),
    )


def calibrate(model, x=X, refine="depthwise-scales"):
    return calib.calibrate(model, x, refine=refine, calibrator="min-max")


@pytest.mark.parametrize(
    ("model", "more_muls"),
    [
        (block("b = Relu(a)"), 0),
        (block(RELU6), 0),
        (block(SILU), 1),
        (block("b = HardSwish(a)", outputs=16), 1),
        (block("b = Identity(a)", last="t = Tanh(b) y = Add(c, t)"), 1),
    ],
    ids=["relu", "relu6", "silu", "two outputs each", "skip"],
)
def test_each_channel_gets_a_scale_of_its_own(model, more_muls):
    refined = calibrate(model)
    adjusted, loud = ir.to_proto(refined.adjusted(model).onnx), UNSEEN * 100
    assert sqnr(run(model, loud)[0], run(adjusted, loud)[0]) > 100
    assert operators(adjusted).count("Mul") == operators(model).count("Mul") + more_muls
    before, after = (
        sqnr(run(model, UNSEEN)[0], run(written(model, each, formats=ONLY_DEPTHWISE), UNSEEN)[0])
        for each in (calibrate(model, refine="none"), refined)
    )
    assert after > before + 8


def test_a_channel_that_was_silent_is_not_clipped_when_it_is_heard():
    model = parse(
        "(float[N, 8, 16] x) => (float[N, 8, 16] y) { y = Conv<group = 8>(x, w) }",
        w=np.ones((8, 1, 1), np.float32),
    )
    calibration = calib.calibrate(model, X * np.float32([1e-4] * 2 + [1] * 6)[:, None])
    assert sqnr(UNSEEN, run(written(model, calibration), UNSEEN)[0]) > 30


@pytest.mark.parametrize("backend", ["onnxruntime", "tvm", "tensorrt"])
def test_a_clip_stays_plain_where_its_result_is_rounded(backend):
    model = block(RELU6)
    found = operators(written(model, calibrate(model), backend))
    assert "Clip" in found
    assert "Min" not in found


@pytest.mark.parametrize(("format", "least_db"), [("float", 100), ("w8", 40)])
@pytest.mark.parametrize("activation", [SILU, RELU6])
def test_an_input_that_stays_float_is_exact_and_costs_no_mul(activation, format, least_db):
    model, loud = block(activation), UNSEEN * 100
    quantized = written(model, calibrate(model), formats={"*": "float", "depthwise": format})
    assert sqnr(run(model, loud)[0], run(quantized, loud)[0]) > least_db
    assert operators(quantized).count("Mul") == operators(model).count("Mul")


def test_an_overridden_input_keeps_its_one_scale():
    calibration = calib.calibrate(block(SILU), X, overrides={"b": (-1, 30)}, min_sqnr_db=0)
    assert not calibration.adjustments.rescalings
