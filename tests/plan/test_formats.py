"""What the writer makes of each format, run as ONNX defines it."""

import numpy as np
import pytest

import calib
from calib.calibration.graphs import quantized_graph
from calib.calibration.planning import plan_on
from calib.calibration.probes import EVERY_FORMAT
from calib.graph.session import Session
from calib.metrics import Sqnr
from tests.graphs import normal, parse

LAYERS = {
    "MatMul": ("float[N, 5, 16]", "a = MatMul(x, w)  y = Add(a, b)", (16, 8), (5, 16)),
    "Gemm": (
        "float[N, 16]",
        "y = Gemm<transB = 1, alpha = 2.0, beta = 3.0>(x, w, b)",
        (8, 16),
        (16,),
    ),
    "Conv": (
        "float[N, 4, 5, 5]",
        "y = Conv<pads = [1, 1, 1, 1]>(x, w, b)",
        (8, 4, 3, 3),
        (4, 5, 5),
    ),
}


def quiet_sqnr(kind, format, opset, positive):
    """On samples a hundredth as loud as those that set the range."""
    signature, nodes, weights, shape = LAYERS[kind]
    bias = 0.01 * normal(8)
    proto = parse(f"({signature} x) => (float y) {{ {nodes} }}", w=weights, b=bias)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    proto.opset_import[0].version = opset
    model, x = calib.load_model(proto), normal(8, *shape)
    x = np.abs(x) if positive else x
    x[1:] /= 100
    x[2] = 0
    calibration = calib.calibrate(model, x, calibrator="min-max", refine="none")
    plan = plan_on(calibration, model, EVERY_FORMAT).with_formats(format)
    score = Sqnr()
    with (
        Session(quantized_graph(calibration, model, plan), ["y"], optimise=False) as quantized,
        Session(model.onnx, ["y"]) as exact,
    ):
        score.update(quantized([x])[0][1:], exact([x])[0][1:])
    return score.value


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("format", ["w8a8-dynamic", "w8a16", "w8"])
@pytest.mark.parametrize(("opset", "positive"), [(17, False), (21, True)])
def test_finer_formats_keep_quiet_samples(kind, format, opset, positive):
    assert quiet_sqnr(kind, format, opset, positive) > 38 > 25 > quiet_sqnr(kind, "w8a8", 17, False)


def test_dynamic_layers_in_a_row_and_beside_static_ones():
    text = """(float[N, 16] x) => (float[N, 16] y, float[N, 16] a) {
        [first] a = Gemm(x, w, b)
        [second] c = Gemm(a, w, b)
        [static] d = Gemm(a, w)
        y = Add(c, d)
    }"""
    model, x = calib.load_model(parse(text, w=(16, 16), b=(16,))), normal(8, 16)
    calibration = calib.calibrate(model, x, calibrator="min-max", refine="none")
    plan = plan_on(calibration, model, EVERY_FORMAT)
    plan = plan.with_formats({"*": "w8a8-dynamic", "static": "w8a8"})
    graph = quantized_graph(calibration, model, plan)
    with (
        Session(graph, ["y", "a"], optimise=False) as run,
        Session(model.onnx, ["y", "a"]) as exact,
    ):
        for got, wanted in zip(run([x]), exact([x]), strict=True):
            np.testing.assert_allclose(got, wanted, atol=0.03 * np.abs(wanted).max())
