import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import calib
from calib.backends.relay.module import quantize_onnx
from tests import graphs
from tests.backends.relay.module.networks import input_scales, layer_types, noise, run, sqnr_db

pytestmark = [pytest.mark.slow, pytest.mark.relay_case]

WEIGHTS = {"w": noise(8, 8), "v": noise(8, 8, seed=1), "b": noise(8, seed=2)}
SHAPES = {"x": (2, 8)}


def write(path, *nodes):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 8]) for name in "xy")
    weights = [numpy_helper.from_array(value, name) for name, value in WEIGHTS.items()]
    graph = helper.make_graph(nodes, "model", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


@pytest.fixture
def branches(tmp_path):
    """Relay visits its layers in the opposite order to the file's."""
    return write(
        tmp_path / "branches.onnx",
        helper.make_node("Relu", ["x"], ["positive"], "relu"),
        helper.make_node("Tanh", ["x"], ["bounded"], "tanh"),
        helper.make_node("MatMul", ["positive", "w"], ["first"], "first"),
        helper.make_node("Gemm", ["bounded", "v", "b"], ["second"], "second"),
        helper.make_node("Sub", ["second", "first"], ["y"], "sub"),
    )


def test_each_layer_gets_the_scale_of_its_own_onnx_tensor(branches):
    module = quantize_onnx(branches, SHAPES, {"positive": (0, 4), "bounded": (-1, 0.5)}, None)
    assert input_scales(module) == pytest.approx([1 / 127, 4 / 127], rel=1e-6)
    x = noise(2, 8, seed=3)
    wanted = np.tanh(x) @ WEIGHTS["v"] + WEIGHTS["b"] - np.maximum(x, 0) @ WEIGHTS["w"]
    assert sqnr_db(run(module, x=x), wanted) > 30


def test_a_missing_range_names_the_tensor_and_its_node(branches):
    with pytest.raises(calib.ModelError, match="'bounded' of node 'second' has no range"):
        quantize_onnx(branches, SHAPES, {"positive": (0, 4)}, None)


def test_a_gemms_alpha_does_not_push_its_input_out_of_range(tmp_path):
    gemm = helper.make_node("Gemm", ["x", "w", "b"], ["y"], "gemm", alpha=-10.0)
    module = quantize_onnx(write(tmp_path / "gemm.onnx", gemm), SHAPES, {"x": (-4, 4)}, None)
    x = noise(2, 8, seed=3)
    assert sqnr_db(run(module, x=x), -10 * x @ WEIGHTS["w"] + WEIGHTS["b"]) > 30


def test_excluded_layers_stay_float_whatever_their_kind():
    model = graphs.small_resnet()
    x = noise(2, 3, 12, 12)
    calibration = calib.calibrate(model, x, exclude=["inner", "head"])
    backend = calib.backend("relay", route="quantize")
    quantized = calib.quantize(model, calibration, backend)
    module, _ = backend.relay_module(quantized._program)
    assert layer_types(module) == ["int32", "float32", "int32", "float32"]
    assert quantized.float_ops["inner"] == quantized.float_ops["head"] == "it was excluded"
    integer = 8 * 27 * 144 + 8 * 8 * 36
    assert quantized.integer_share == pytest.approx(integer / (integer + 8 * 72 * 36 + 80))
    assert sqnr_db(run(module, x=x), graphs.run(model, x)[0]) > 30
