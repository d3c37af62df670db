"""A model whose only layer is a ConvTranspose, from the saved file in a plain runtime."""

import numpy as np
import onnxruntime
import pytest

import calib
from tests.backends.checks import saved_run
from tests.graphs import normal, parse, run, sqnr

GROUPED = ((2, 8, 5, 6), (8, 3, 3, 3), 2, "strides = [2, 2], pads = [1, 0, 1, 1]")
OTHERS = [
    ((1, 6, 5, 4), (6, 1, 4, 4), 6, "strides = [2, 2], pads = [1, 1, 1, 1]"),
    ((1, 9, 4, 4), (9, 4, 3, 2), 3, 'strides = [2, 3], auto_pad = "SAME_UPPER"'),
    ((1, 16, 4, 4), (16, 8, 3, 3), 1, "strides = [3, 2], output_padding = [2, 1]"),
    ((2, 4, 9), (4, 2, 3), 4, "strides = [2], dilations = [2]"),
]


def deconvolution(x, weights, groups, attributes):
    """The model. Each group's weights are a quarter of the size of the last one's."""
    gains = np.repeat(0.25 ** np.arange(groups, dtype=np.float32), weights[0] // groups)
    return parse(
        f"""(float{list(x)} x) => (float[{", ".join("?" * len(x))}] y) {{
            [up] y = ConvTranspose<group = {groups}, {attributes}>(x, w, bias)
        }}""",
        w=normal(*weights) * gains.reshape(-1, *[1] * (len(x) - 1)),
        bias=normal(groups * weights[1], scale=1e-3),
    )


@pytest.mark.parametrize(
    "case", [GROUPED, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)]
)
def test_the_default_plan_quantizes_it(backend, case):
    model, x = deconvolution(*case), normal(*case[0])
    quantized = calib.quantize(model, calib.calibrate(model, [x]), backend)
    assert quantized.plan.layers["up"].format == "w8a8"
    assert sqnr(run(model, x)[0], saved_run(quantized, backend, x)[0]) > 25


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_each_output_channel_of_each_group_has_its_own_scale(name):
    model, x = deconvolution(*OTHERS[0]), normal(*OTHERS[0][0])
    quantized = calib.quantize(model, calib.calibrate(model, [x], formats="w8"), name)
    [wanted], [got] = run(model, x), saved_run(quantized, name, x)
    assert min(sqnr(wanted[:, channel], got[:, channel]) for channel in range(6)) > 38


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("inputs", [64, 63])
def test_sums_do_not_saturate(name, inputs):
    model = parse(
        f"""(float[1, {inputs}, 3, 3] x) => (float[1, 4, 7, 7] y) {{
            y = ConvTranspose<strides = [2, 2]>(x, w)
        }}""",
        w=np.ones((inputs, 4, 3, 3), np.float32),
    )
    x = np.ones((1, inputs, 3, 3), np.float32)
    quantized = calib.quantize(model, calib.calibrate(model, [x], formats="w8a8"), name)
    assert sqnr(run(model, x)[0], saved_run(quantized, name, x)[0]) > 40


def test_onnx_runtime_uses_its_integer_convolution(tmp_path):
    model = deconvolution(*GROUPED)
    calibration = calib.calibrate(model, [normal(*GROUPED[0])])
    calib.quantize(model, calibration).save(tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    assert b"QLinearConv" in (tmp_path / "optimised.onnx").read_bytes()
