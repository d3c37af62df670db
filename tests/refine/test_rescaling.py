import numpy as np
import onnx_ir as ir
import pytest

import calib
from calib.refine.adjustments import Scaling
from tests.graphs import normal, parse, run, sqnr
from tests.refine.models import (
    adjusted_output,
    int8_sqnr,
    mobile_block,
    uneven,
    uneven_resnet,
    uneven_transformer,
    written,
)

CASES = [("equalization", uneven_resnet, (3, 8, 8)), ("smoothing", uneven_transformer, (6, 32))]


@pytest.mark.parametrize(("refine", "make", "shape"), CASES)
def test_rescaling_keeps_the_float_outputs_and_mends_int8(refine, make, shape, tmp_path):
    model, x, unseen = make(), normal(64, *shape), normal(16, *shape, seed=1)
    refined = calib.calibrate(model, x, refine=refine, calibrator="min-max")
    assert sqnr(run(model, unseen)[0], adjusted_output(model, refined, unseen, tmp_path)) > 100
    plain = refined.with_calibrator("min-max")
    assert int8_sqnr(model, refined, unseen) > int8_sqnr(model, plain, unseen) + 5


@pytest.mark.parametrize(("refine", "make", "shape"), CASES)
def test_ranges_describe_the_adjusted_model(refine, make, shape):
    model, x = make(), normal(24, *shape)
    refined = calib.calibrate(model, x, refine=refine, calibrator="average-max")
    measured = calib.calibrate(refined.adjusted(model), x, refine="none", calibrator="average-max")
    assert refined.ranges.keys() == measured.ranges.keys()
    for name, wanted in measured.ranges.items():
        np.testing.assert_allclose(refined.ranges[name], wanted, rtol=1e-4, err_msg=name)
    plain = calib.calibrate(model, x, refine="none")
    assert refined.with_calibrator("mse").ranges == plain.ranges


def test_only_a_norm_that_others_read_costs_a_mul():
    model = uneven_transformer()
    graph = calib.calibrate(model, normal(16, 6, 32)).adjusted(model).onnx.graph
    assert [node.outputs[0].name for node in graph if node.op_type == "Mul"] == ["second_smoothed"]


def test_the_gate_of_squeeze_and_excite_takes_the_projections_gains(tmp_path):
    model, x, unseen = mobile_block(), normal(32, 3, 8, 8), normal(8, 3, 8, 8, seed=1)
    refined = calib.calibrate(model, x, refine="smoothing")
    added = [each for each in refined.adjustments.rescalings if not isinstance(each, Scaling)]
    assert "gate_smoothed" in [each.output for each in added]
    wanted, only = run(model, unseen)[0], {"*": "float", "project": "w8a8"}
    assert sqnr(wanted, adjusted_output(model, refined, unseen, tmp_path)) > 100
    before, after = (
        sqnr(wanted, run(written(model, each, formats=only), unseen)[0])
        for each in (calib.calibrate(model, x, refine="none"), refined)
    )
    assert after > before + 5


def test_an_overridden_tensor_is_not_rescaled():
    x = normal(16, 3, 8, 8)
    refined = calib.calibrate(uneven_resnet(), x, refine="equalization", overrides={"h": (0, 50)})
    scaled = {each.node for each in refined.adjustments.rescalings if isinstance(each, Scaling)}
    assert scaled == {"inner", "outer"}
    assert refined.ranges["h"] == (0, 50)


@pytest.mark.parametrize(
    ("between", "outputs"),
    [
        ("b = Relu(a)", ""),
        ("b = Clip(a, zero, six)", ""),
        ("b = Clip(a, minus_six, six)", ""),
        ("c = Clip(a, zero, six) b = AveragePool<kernel_shape = [1, 1]>(c)", ""),
        ("b = Sigmoid(a)", ""),
        ("b = Add(a, six)", ""),
        ("b = Add(a, x)", ""),
        ("b = Mul(a, a)", ""),
        ("b = Relu(a) z = Mul(b, by_channel)", ", float[N, 8, 8, 8] z"),
        ("b = Relu(a) z = Mul(b, by_column)", ", float[N, 8, 8, 8] z"),
        ("b = Transpose<perm = [0, 2, 1, 3]>(a)", ""),
        ("b = Relu(a)", ", float[N, 8, 8, 8] b"),
        ("one = Conv(x, single) b = Add(a, one)", ""),
        ("b = Add(a, by_column)", ""),
        ("masked = Add(a, mask) b = Relu(masked)", ""),
    ],
)
def test_gains_cross_only_what_carries_them(between, outputs):
    model = parse(
        f"""(float[N, 8, 8, 8] x) => (float[N, 8, 8, 8] y{outputs}) {{
            a = Conv(x, loud)
            {between}
            y = Conv(b, quiet)
        }}""",
        loud=normal(8, 8, 1, 1, scale=0.01) * uneven(8, 1, 1, 1),
        quiet=normal(8, 8, 1, 1) / uneven(8, 1, 1),
        single=normal(1, 8, 1, 1, scale=0.01),
        by_channel=normal(8, 1, 1),
        by_column=normal(8, scale=0.01),
        mask=np.float32([0] * 7 + [-3e38]).reshape(8, 1, 1),
        zero=np.float32(0),
        six=np.float32(6),
        minus_six=np.float32(-6),
    )
    refined = calib.calibrate(model, normal(8, 8, 8, 8), refine="equalization")
    carries = between in ("b = Relu(a)", "b = Clip(a, zero, six)") and not outputs
    assert bool(refined.adjustments.rescalings) == (carries or "by_channel" in between)
    x = normal(2, 8, 8, 8, scale=100)
    adjusted = ir.to_proto(refined.adjusted(model).onnx)
    for wanted, got in zip(run(model, x), run(adjusted, x), strict=True):
        assert sqnr(wanted, got) > 100


def test_channels_that_only_happened_to_be_quiet_are_not_amplified():
    model = parse(
        """(float[N, 64] x) => (float[N, 8] y) {
            a = Gemm(x, same)
            b = Relu(a)
            y = Gemm(b, w)
        }""",
        same=np.eye(64, dtype=np.float32),
        w=(64, 8),
    )
    one_class_each = 20 * np.eye(64, dtype=np.float32) + normal(64, 64, scale=0.3)
    refined = calib.calibrate(model, one_class_each[:4], calibrator="min-max")
    assert int8_sqnr(model, refined, one_class_each[4:]) > 30
