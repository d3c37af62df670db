"""The exported scales, against the Q/DQ file that calib writes."""

import json

import numpy as np
import onnx
import pytest

import calib
from tests.graphs import normal, parse, small_resnet

DATA = normal(64, 3, 12, 12)


def uneven_resnet():
    """Its inner channels differ so much in size that equalization rescales them."""
    model, gains = small_resnet(), np.geomspace(0.05, 20, 8, dtype="float32")
    factors = {"w2": gains[:, None, None, None], "b2": gains, "w3": 1 / gains[:, None, None]}
    for name, array in constants(model).items():
        [tensor] = [each for each in model.graph.initializer if each.name == name]
        tensor.CopyFrom(onnx.numpy_helper.from_array(array * factors.get(name, 1), name))
    return model


def constants(model):
    return {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}


@pytest.mark.parametrize("refine", ["none", "best"])
@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric"])
def test_the_numbers_are_those_of_the_qdq_file(tmp_path, refine, scheme):
    model = uneven_resnet()
    calibration = calib.calibrate(model, DATA, refine=refine)
    scales = calibration.scales(model, scheme)
    assert json.loads(json.dumps(scales, allow_nan=False)) == scales
    assert scales["rescaled"] == (refine == "best")
    assert list(scales["weights"]) == ["stem", "inner", "outer", "head"]

    calibration.adjusted(model, rounded=True).save(tmp_path / "float.onnx")
    calib.quantize(model, calibration, scheme=scheme, target="avx-vnni").save(tmp_path / "q.onnx")
    floats, qdq = constants(onnx.load(tmp_path / "float.onnx")), onnx.load(tmp_path / "q.onnx")
    stored, makers = constants(qdq), {node.output[0]: node for node in qdq.graph.node}
    for name, layer in scales["weights"].items():
        [node] = [each for each in qdq.graph.node if each.name == name]
        grid = scales["activations"][layer["input"]]
        scale, zero_point = (stored[each] for each in makers[node.input[0]].input[1:])
        assert grid["scale"] == float(scale)
        assert grid["zero_point"] == int(zero_point) - (128 if grid["dtype"] == "int8" else 0)

        integers, steps, _ = (stored[each] for each in makers[node.input[1]].input)
        assert layer["scales"] == steps.tolist()
        weights = np.moveaxis(floats[layer["tensor"]], layer["axis"], -1)
        np.testing.assert_array_equal(
            np.rint(weights / steps), np.moveaxis(integers, layer["axis"], -1)
        )


def test_what_stays_float_has_no_scales():
    model = parse(
        """(float[N, 4] x) => (float[N, 3] y, float[N, 4] endless) {
            [first] a = MatMul(x, w1)
            [second] y = MatMul(a, w2)
            endless = Div(x, zero)
        }""",
        w1=(4, 5),
        w2=(5, 3),
        zero=np.float32(0),
    )
    scales = calib.calibrate(model, normal(8, 4), exclude="second").scales(model)
    assert (list(scales["weights"]), scales["excluded"]) == (["first"], ["second"])
    assert (scales["weights"]["first"]["axis"], len(scales["weights"]["first"]["scales"])) == (1, 5)
    assert set(scales["activations"]) == {"x", "a", "y"}


def test_bad_input_is_refused():
    calibration = calib.calibrate(small_resnet(), DATA, refine="none")
    with pytest.raises(calib.CalibrationError, match="another model"):
        calibration.scales(uneven_resnet())
    with pytest.raises(calib.OptionError, match="unknown scheme"):
        calibration.scales(small_resnet(), "skewed")
