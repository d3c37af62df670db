"""A calibration fits the models that compute the same, however they are stored, and no other."""

import numpy as np
import onnx
import pytest

import calib
from calib.calibration.result import is_adjusted
from tests.compatibility.stored import DATA, network
from tests.graphs import normal, parse, run, small_resnet

TEXT = """(float[N, 2, 4] x, bool flag, float[4] gain) => (float[N, 2, 4] y, float[N, 2, 4] a) {
    a = MatMul(x, w)
    b = Softmax(a)
    c = LeakyRelu<alpha = 0.1>(a)
    words = Constant<value = string[1] {"1.5"}>()
    number = Cast<to = 1>(words)
    d = If(flag) <
        then_branch = first () => (float[N, 2, 4] p) { p = Mul(b, gain) },
        else_branch = second () => (float[N, 2, 4] q) { q = Mul(c, number) }
    >
    y = Relu(d)
}"""
SWAPPED = TEXT.replace("then_", "@").replace("else_", "then_").replace("@", "else_")


def model(text=TEXT, opset=13, gain=1.0):
    return parse(text, opset, w=(4, 4), gain=np.full(4, gain, np.float32))


@pytest.fixture(scope="module")
def calibration():
    return calib.calibrate(model(), [[normal(4, 2, 4), np.array(True)]], refine="none")


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(model(opset=11), id="opset"),
        pytest.param(model(gain=2), id="default"),
        pytest.param(model(SWAPPED), id="branches"),
        pytest.param(model(TEXT.replace("0.1", "0.2")), id="attribute"),
        pytest.param(model(TEXT.replace("1.5", "2.5")), id="string"),
        pytest.param(model(TEXT.replace("4] a)", "4] b)")), id="output"),
        pytest.param(model(TEXT.replace("[N, 2, 4]", "[N, 3, 4]")), id="size"),
    ],
)
def test_a_model_that_computes_something_else_is_refused(calibration, other):
    with pytest.raises(calib.CalibrationError, match="made for another model"):
        calib.quantize(other, calibration)


def test_how_a_file_stores_the_model_does_not_matter(calibration):
    other = model(TEXT.replace("[N,", "[batch,"))
    graph = other.graph
    weights = graph.initializer.pop(0)
    nodes = [onnx.helper.make_node("Constant", [], ["w"], value=weights)]
    nodes += [graph.node[index] for index in (3, 4, 0, 2, 1, 5, 6)]
    inputs = graph.input[:2]
    other.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "g", inputs, graph.output, graph.initializer)
    )
    other.doc_string, other.ir_version = "edited", 7
    other.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    assert calibration.model_for(other).fingerprint == calibration.fingerprint


def test_exclusions_and_roundings_follow_their_nodes_when_those_are_renamed(tmp_path):
    x, renamed = normal(8, 3, 12, 12), small_resnet()
    names = [node.name for node in renamed.graph.node]
    for node, name in zip(renamed.graph.node, reversed(names), strict=True):
        node.name = name
    calibration = calib.calibrate(small_resnet(), x, exclude="head")
    outputs = []
    for source in (small_resnet(), renamed):
        calib.quantize(source, calibration).save(tmp_path / "int8.onnx")
        outputs += run(tmp_path / "int8.onnx", x)
    np.testing.assert_array_equal(*outputs)


def test_an_adjusted_model_is_known_until_it_is_edited(tmp_path):
    calibration = calib.calibrate(network(), DATA)
    calibration.adjusted(network(), rounded=True).save(tmp_path / "adjusted.onnx")
    adjusted = onnx.load(tmp_path / "adjusted.onnx")
    assert is_adjusted(calib.load_model(adjusted), calibration)
    next(node for node in adjusted.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    assert not is_adjusted(calib.load_model(adjusted), calibration)
