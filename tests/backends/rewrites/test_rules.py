import numpy as np
import onnx
import onnx_ir as ir
import pytest

import calib
from calib.backends.rewrites import apply_rules, differs, expand, length, only, refuse, rewrites
from tests.graphs import normal, parse, run


@rewrites("Neg")
def by_product(node, build):
    return build.Mul(node.inputs[0], -1)


def applied(source, *rules, shapes=None):
    model = ir.from_proto(source)
    apply_rules(model, rules, "Runtime", shapes)
    return ir.to_proto(model)


def operators(model):
    return [node.op_type for node in ir.from_proto(model).graph.all_nodes()]


def test_a_rewrite_keeps_values_and_names_in_subgraphs_too():
    source = parse(
        """(float[3] x, bool flag) => (float[3] y) {
            [flip] a = Neg(x)
            y = If<
                then_branch = yes () => (float[3] b) { b = Neg(a) },
                else_branch = no () => (float[3] c) { c = Abs(a) }
            >(flag)
        }"""
    )
    model = applied(source, by_product)
    onnx.checker.check_model(model, full_check=True)
    assert operators(model) == ["Mul", "If", "Mul", "Abs"]
    assert (model.graph.node[0].name, model.graph.node[0].output) == ("flip", ["a"])
    x = normal(3)
    np.testing.assert_array_equal(run(model, x, np.array(True))[0], x)


def test_written_nodes_meet_the_other_rules_but_not_their_own():
    @rewrites("Abs")
    def twice(node, build):
        return build.Abs(build.Neg(node.inputs[0]))

    model = applied(parse("(float[3] x) => (float[3] y) { y = Abs(x) }"), twice, by_product)
    assert operators(model) == ["Mul", "Abs"]


def test_an_output_may_become_an_input_or_a_constant():
    source = parse("(float[2] x) => (float[2] a, float[2] b) { a = Relu(x) b = Sign(x) }")
    same = rewrites("Relu")(lambda node, build: node.inputs[0])
    ones = rewrites("Sign")(lambda node, build: build.Exp(np.zeros(2, np.float32)))
    model = applied(source, same, ones)
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["x", "a", "b"]
    np.testing.assert_array_equal(run(model, np.float32([3, 4])), [[3, 4], [1, 1]])


def test_fixed_shapes_fold_what_follows_from_them():
    source = parse("(float[N, 2] x) => (float[N, 2] y) { s = Shape(x) y = Expand(w, s) }", w=(2,))
    assert operators(applied(source, shapes={"x": (5, 2)})) == ["Expand"]


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (refuse("Softmax", because="it is too soft"), "it is too soft"),
        (only("Softmax", axis=-1), "axis=0 is not supported"),
        (rewrites("Softmax")(lambda node, _: length(node.inputs[0], 0)), "axis 0 of 'x' has no"),
    ],
)
def test_a_refusal_names_the_node_and_the_reason(rule, reason):
    source = parse("(float[N, 2] x) => (float[N, 2] y) { [soft] y = Softmax<axis = 0>(x) }")
    with pytest.raises(calib.BackendError, match=f"Runtime .* Softmax node 'soft': {reason}"):
        applied(source, rule)
    assert operators(applied(source, rule.when(differs(axis=0)))) == ["Softmax"]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Selu<alpha = 2.0>(x)",
        'y = Gelu<approximate = "tanh">(x)',
        "a, mean = LayerNormalization(x, gain) y = Add(a, mean)",
        'y = SoftmaxCrossEntropyLoss<reduction = "none">(x, labels)',
    ],
)
def test_a_function_body_computes_the_same(nodes):
    text = f"(float[N, 4] x) => (float[] y) {{ {nodes} }}"
    source, x = parse(text, 20, gain=(4,), labels=np.array([1, 0, 3])), normal(3, 4)
    operator = source.graph.node[0].op_type
    model = applied(source, expand(operator))
    assert operator not in operators(model)
    np.testing.assert_allclose(run(model, x)[0], run(source, x)[0], atol=1e-5)
