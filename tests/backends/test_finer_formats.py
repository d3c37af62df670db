"""Each format that a backend has, from the saved file in a plain runtime."""

import numpy as np
import pytest

import calib
from tests.backends.checks import saved_run
from tests.graphs import normal, parse, run, sqnr

FORMATS = ("w8a8-dynamic", "w8a16", "w8")
# Each layer reads an input, so nothing but its own format rounds what it multiplies.
SIDE_BY_SIDE = parse(
    """(float[3, 16, 6, 6] image, float[3, 5, 128] tokens, float[3, 32] flat)
    => (float[3, 8, 4, 4] a, float[3, 16, 4, 4] b, float[3, 5, 16] c, float[3, 8] d) {
        a = Conv(image, dense, bias)
        b = Conv<group = 16>(image, depthwise)
        product = MatMul(tokens, matrix)
        c = Add(product, row)
        d = Gemm<transB = 1>(flat, head, bias)
    }""",
    dense=(8, 16, 3, 3),
    depthwise=(16, 1, 3, 3),
    matrix=(128, 16),
    head=(8, 32),
    bias=normal(8, scale=0.001),
    row=normal(16, scale=0.001),
)


def formats_of(plan):
    return {row.format.name for row in plan.outline.placement.rows}


@pytest.mark.parametrize("format", FORMATS)
def test_a_finer_format_keeps_quiet_samples_or_is_refused(backend, format):
    """The last two are a hundredth as loud as the first, so `w8a8` would leave little of them."""
    inputs = [normal(3, 16, 6, 6), normal(3, 5, 128), normal(3, 32)]
    for x in inputs:
        x[1:] /= 100
    calibration = calib.calibrate(SIDE_BY_SIDE, [inputs], calibrator="min-max", refine="none")
    plan = calibration.plan(SIDE_BY_SIDE, backend)
    if format not in formats_of(plan):
        with pytest.raises(calib.OptionError, match=f"has no format '{format}'; choose from w8a8"):
            plan.with_formats(format)
        return
    plan = plan.with_formats({"*": "float"}).with_formats(format)
    assert list(plan.formats.values()).count(format) >= 2
    quantized = calib.quantize(SIDE_BY_SIDE, calibration, backend, plan=plan)
    outputs = saved_run(quantized, backend, *inputs)
    meant = run(quantized._program.graph, *inputs)
    for wanted, literal, got in zip(run(SIDE_BY_SIDE, *inputs), meant, outputs, strict=True):
        assert sqnr(wanted[1:], got[1:]) > 36
        assert sqnr(literal, got) > (90 if format == "w8" else 55)  # It rounds nothing else.


@pytest.mark.parametrize("between", ["Relu(a)", "MaxPool<kernel_shape = [1, 1]>(a)"])
def test_a_w8_layer_among_integer_ones_does_not_overflow(backend, between):
    """Its weights are not limited in pairs, so no runtime may run it in integers by itself."""
    model = parse(
        f"""(float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y, float[1, 16, 4, 4] z) {{
            a = Conv(x, same)
            b = {between}
            [middle] c = Conv(b, ones)
            y = Conv(c, same)
            z = Conv(b, same)
        }}""",
        same=np.eye(16, dtype=np.float32)[..., None, None],
        ones=np.ones((16, 16, 1, 1), np.float32),
    )
    x = np.ones((1, 16, 4, 4), np.float32)
    calibration = calib.calibrate(model, x, calibrator="min-max", refine="none")
    plan = calibration.plan(model, backend)
    if "w8" not in formats_of(plan):
        pytest.skip("the backend has no w8")
    plan = plan.with_formats({"middle": "w8"})
    y, _ = saved_run(calib.quantize(model, calibration, backend, plan=plan), backend, x)
    np.testing.assert_allclose(y, 16, rtol=0.01)
