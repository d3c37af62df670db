"""Normalising never changes a model: a step that would is done right, or left out."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import calib
from calib.graph import simplify
from tests.graph.test_model import assert_unchanged, operators
from tests.graphs import normal, parse, run

X = normal(3, 3, 4, 5)
CONSTANTS = {
    "w": (3, 3, 1, 1),
    "positive": np.float32([1, 2, 3]),
    "image": normal(1, 3, 4, 5),
    "larger": np.float32([1, 1, 1.5, 2.6]),
    "smaller": np.float32([1, 1, 0.6, 0.7]),
    "both": np.float32([1, 1, 0.6, 1.7]),
    "none": np.float32([]),
    "minus_two": np.float32(-2),
    "minus_one": np.float32(-1),
    "half": np.float32(0.5),
    "one": np.int64(1),
    "two": np.int64(2),
}


def network(nodes, opset=17):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    return parse(f"(float[N, 3, 4, 5] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", opset, **used)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, 'y = Upsample<mode = "linear">(x, larger)'),
        (9, "y = Upsample(x, larger)"),
        (10, "y = Resize(x, smaller)"),
        (
            11,
            'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, none, larger)',
        ),
        (11, "y = Hardmax(x)"),
        (11, "y = Hardmax<axis = -2>(x)"),
        (11, "y = Softmax(x)"),
        (9, "y = MeanVarianceNormalization(x)"),
    ],
)
def test_an_old_operator_keeps_its_meaning(opset, nodes):
    assert assert_unchanged(network(nodes, opset), X).onnx.opset_imports == {"": 17}


def test_an_old_operator_with_no_later_form_is_named():
    with pytest.raises(calib.ModelError, match="from opset 10: Resize 'zoom' would compute"):
        calib.load_model(network("[zoom] y = Resize(x, both)", 10))
    nodes = "y = BatchNormalization<spatial = 0>(x, positive, positive, positive, positive)"
    with pytest.raises(calib.ModelError, match="from opset 7: BatchNormalization has no form"):
        calib.load_model(network(nodes, 7))


@pytest.mark.parametrize(
    ("nodes", "result"),
    [
        ("parts = SplitToSequence<axis = 2>(x, two) y = SequenceAt(parts, one)", ["Split"]),
        (
            """a = Max(x, minus_one) b = Min(a, half)
               c = Max(x, minus_two) d = Min(c, minus_one) y = Add(b, d)""",
            ["Clip", "Clip", "Add"],
        ),
    ],
)
def test_a_rewrite_that_would_be_invalid_is_mended(nodes, result):
    assert operators(assert_unchanged(network(nodes), X)) == result


def test_only_the_nodes_that_would_change_are_left_alone():
    source = network("""
        a = Conv(x, w)
        b = BatchNormalization(a, positive, positive, positive, positive)
        c = Clip(b, minus_two, minus_one)
        d = Relu(c)
        y = Add(b, d)""")
    assert operators(assert_unchanged(source, X)) == ["Conv", "Clip", "Relu", "Add"]


@pytest.mark.parametrize("opset", [15, 17])
def test_a_batch_norm_in_training_mode_stays_so(opset):
    nodes = (
        "y, m, v = BatchNormalization<training_mode = 1>(x, positive, positive, positive, positive)"
    )
    assert_unchanged(network(nodes, opset), X)


@pytest.mark.parametrize("operator", ["LRN<size = 3, alpha = 1.0>", "LpNormalization<p = 1>"])
def test_a_constant_is_folded_only_to_the_runtimes_value(operator):
    assert_unchanged(network(f"a = {operator}(image) y = Add(x, a)"), X)


def crash(model):
    model.graph[0].op_type = "Neg"
    raise RuntimeError("halfway")


def lose_a_constant(model):
    model.graph.initializers.pop("half")


def add_an_unknown_attribute(model):
    for node in model.graph:
        if node.op_type == "Mul":
            node.attributes.add(ir.AttrInt64("unknown", 1))


@pytest.mark.parametrize("step", [crash, lose_a_constant, add_an_unknown_attribute])
def test_a_faulty_step_is_left_out_and_the_others_are_not(step, monkeypatch):
    monkeypatch.setattr(simplify, "_STEPS", (*simplify._STEPS, step))
    source = network("a = Identity(x) b = Relu(a) y = Mul(b, half)")
    assert operators(assert_unchanged(source, X)) == ["Relu", "Mul"]


@pytest.mark.parametrize(("mode", "pads"), [("UPPER", [1, 2, 2, 2]), ("LOWER", [2, 2, 1, 2])])
def test_same_padding_allows_for_dilation(mode, pads):
    def conv(padding):
        nodes = f"y = Conv<{padding}, dilations = [2, 2], strides = [2, 1]>(x, w)"
        return parse(
            f"(float[N, 3, 4, 5] x) => (float[N, 2, 2, 5] y) {{ {nodes} }}", w=(2, 3, 3, 3)
        )

    model = calib.load_model(conv(f'auto_pad = "SAME_{mode}"'))
    np.testing.assert_array_equal(run(ir.to_proto(model.onnx), X), run(conv(f"pads = {pads}"), X))


def test_random_operators_are_neither_folded_nor_merged_nor_taken_for_a_change():
    source = network(
        """chance = Sigmoid(image)
        a = Bernoulli(chance)
        b = Bernoulli(chance)
        noise = RandomNormalLike(x)
        noisy = Sum(a, b, noise)
        c = Conv(noisy, w)
        y = BatchNormalization(c, positive, positive, positive, positive)""",
        15,
    )
    model = calib.load_model(source)
    assert operators(model) == ["Bernoulli", "Bernoulli", "RandomNormalLike", "Sum", "Conv"]
    assert calib.calibrate(model, X, refine="none").samples == len(X)


def test_float16_rounding_is_not_taken_for_a_change():
    source = parse(
        """(float16[N, 64] x) => (int64[N, 32] order) {
            product = MatMul(x, w)
            sum = Add(product, b)
            values, order = TopK(sum, k)
        }""",
        w=normal(64, 512).astype(np.float16),
        b=normal(512, scale=100).astype(np.float16),
        k=np.int64([32]),
    )
    model = calib.load_model(source)
    assert operators(model) == ["Cast", "Gemm", "TopK"]
    assert calib.calibrate(model, normal(8, 64), refine="none").samples == 8


def test_widening_float16_leaves_the_original_as_it_was():
    text = "(float16[N, 8] x) => (float16[N, 8] y) { h = MatMul(x, w) y = Tanh(h) }"
    source, x = parse(text, w=normal(8, 8).astype(np.float16)), normal(4, 8).astype(np.float16)
    model = calib.load_model(source)
    assert calib.calibrate(model, x).ranges["y"] == pytest.approx((-1, 1), abs=0.05)
    np.testing.assert_array_equal(run(ir.to_proto(model.original()), x), run(source, x))


def test_a_loop_that_may_never_end_is_not_tried_on_noise():
    source = parse(
        """(float x) => (float y) {
            y = Loop(endless, yes, x) <body = g (int64 i, bool c, float a) => (bool more, float b) {
                b = Abs(a)
                more = Equal(a, b)
            }>
        }""",
        endless=np.int64(2**63 - 1),
        yes=np.array(True),
    )
    assert operators(calib.load_model(source)) == ["Loop"]


def test_shapes_from_before_the_batch_was_freed_are_not_folded():
    source = onnx.shape_inference.infer_shapes(
        parse("(float[1, 4] x) => (float[1, 4] y) { a = Relu(x) s = Shape(a) y = Reshape(a, s) }")
    )
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    model, x = calib.load_model(source), normal(3, 4)
    for graph in (model.onnx, model.original()):
        np.testing.assert_array_equal(run(ir.to_proto(graph), x)[0], x.clip(0))
