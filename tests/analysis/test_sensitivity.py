from dataclasses import replace

import numpy as np
import pytest
from onnx.numpy_helper import to_array

import calib
from tests.analysis.models import DATA, chain, clipping
from tests.graphs import normal, parse, run, small_resnet, sqnr


@pytest.mark.parametrize("batch", ["N", 5])
def test_figures_are_those_worked_out_by_hand(batch):
    model = chain(batch)
    calibration = clipping(model)
    w1, w2, w3 = map(to_array, model.graph.initializer)
    b = np.tanh(DATA[:16] @ w1)
    step, zero = calibration.qparams("b").scale, calibration.qparams("b").zero_point
    integers = np.rint(b / step) + zero
    scales = np.abs(w2).max(axis=0) / 127
    c = ((integers.clip(0, 255) - zero) * step) @ (np.rint(w2 / scales) * scales)

    found = calib.inspect(model, calibration, DATA)

    second = found.layers[1]
    assert found.samples == 16
    assert second.sqnr_db == pytest.approx(sqnr(b @ w2, c), abs=0.01)
    outputs = np.tanh(b @ w2) @ w3, np.tanh(c) @ w3
    assert second.output_sqnr_db == pytest.approx(sqnr(*outputs), abs=0.01)
    assert second.clipped_share == pytest.approx(np.mean((integers < 0) | (integers > 255)))
    assert [layer.compute_share for layer in found.layers] == pytest.approx([0.64, 0.32, 0.04])
    assert str(found).splitlines()[4].endswith("second")


def sequence_model():
    return parse(
        """(float[N, 5, 16] x) => (float[N, 5, 4] y) {
            [first] a = MatMul(x, w1)
            b = Add(b1, a)
            c = Tanh(b)
            [second] d = MatMul(c, w2)
            y = Add(d, b2)
        }""",
        w1=(16, 8),
        b1=(8,),
        w2=(8, 4),
        b2=(4,),
    )


@pytest.mark.parametrize(
    ("make", "shape"), [(small_resnet, (3, 12, 12)), (sequence_model, (5, 16))]
)
def test_effect_is_that_of_quantizing_the_refined_layer_alone(make, shape, tmp_path):
    model, data = make(), normal(16, *shape) + 1
    calibration = calib.calibrate(model, data, refine="best")
    assert calibration.adjustments.roundings
    layers = calib.inspect(model, calibration, data, backend="tensorrt").layers
    for layer in layers:
        others = tuple(each.name for each in layers if each is not layer)
        alone = replace(calibration, excluded=others)
        calib.quantize(model, alone, "tensorrt").save(tmp_path / "alone.onnx")
        measured = sqnr(run(model, data)[0], run(str(tmp_path / "alone.onnx"), data)[0])
        assert layer.output_sqnr_db == pytest.approx(measured, abs=0.2)


def test_excluded_layers_are_measured_and_those_with_no_kernel_are_not():
    model = parse(
        """(float[N, 2, 4, 4] x) => (float[N, 2, 5, 5] y) {
            [down] a = Conv(x, w1)
            bias = ReduceMean<axes = [0, 2, 3], keepdims = 0>(x)
            [up] y = ConvTranspose(a, w2, bias)
        }""",
        w1=(3, 2, 1, 1),
        w2=(3, 2, 2, 2),
    )
    data = normal(4, 2, 4, 4)
    down, up = calib.inspect(model, calib.calibrate(model, data, exclude="down"), data).layers
    assert (down.float_reason, down.sqnr_db > 30) == ("it was excluded", True)
    assert (up.sqnr_db, up.output_sqnr_db, up.clipped_share) == (None, None, None)
    assert up.float_reason == "its bias is not one constant for each channel"
    assert up.compute_share == pytest.approx(0.8)
