"""Graphs as exporters old and new write them, on every backend."""

import numpy as np
import onnx
import pytest

import calib
from tests.backends.checks import assert_close, quantized_run
from tests.graphs import normal, parse, run, small_resnet, sqnr

# What a backend cannot build, and must name.
LACKS = {"relay": ("If", "Loop"), "tvm": ("Loop",)}


def test_a_model_from_an_old_exporter(backend):
    model = parse(
        """(float[1, 3, 6, 6] x, float[4, 3, 3, 3] w) => (float[1, 2, 8, 8] y) {
            a = Conv(x, w)
            b = BatchNormalization(a, gamma, beta, beta, gamma)
            c = Clip<min = 0.0, max = 6.0>(b)
            scales = Constant<value = float[4] {1, 1, 2, 2}>()
            d = Upsample(c, scales)
            v = Constant<value = float[2, 4, 1, 1] {1, 2, 3, 4, -1, 1, -2, 2}>()
            y = Conv(d, v)
        }""",
        9,
        w=(4, 3, 3, 3),
        gamma=np.float32([1, 2, 3, 4]),
        beta=(4,),
    )
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = -1
    assert assert_close(backend, model, normal(2, 3, 6, 6)).integer_share == 1


def test_the_newest_opset(backend):
    model, x = small_resnet(), normal(2, 3, 12, 12)
    model.opset_import[0].version = onnx.defs.onnx_opset_version()
    model.ir_version = onnx.IR_VERSION
    quantized, [y] = quantized_run(backend, model, x)
    assert sqnr(run(small_resnet(), x)[0], y) > 28
    assert quantized.float_ops == {}


def test_a_function_called_twice(backend):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "local": 1]>
        test (float[N, 2] x) => (float[N, 2] y) { h = local.dense(x) y = local.dense(h) }
        <domain: "local", opset_import: ["": 17]>
        dense (a) => (b) {
            w = Constant<value = float[2, 2] {1, 2, -3, 1}>()
            b = MatMul(a, w)
        }""")
    assert assert_close(backend, model, normal(8, 2)).integer_share == 1


IF = """b = If(flag) <
    then_branch = yes () => (float[3, 1, 4] t) { t = MatMul(a, w) },
    else_branch = no () => (float[3, 1, 4] e) { e = Neg(a) }
>"""
LOOP = """b = Loop(twice, flag, x) <
    body = step (int64 i, bool go, float[3, 1, 4] sum) => (bool on, float[3, 1, 4] next) {
        on = Identity(go)
        next = Add(sum, a)
    }
>"""


@pytest.mark.parametrize(
    ("operator", "text", "reason"),
    [
        ("If", IF, "control flow is not quantized"),
        ("Loop", LOOP, "control flow is not quantized"),
        ("Softsign", "b = Softsign(a)", "there is no integer rule for Softsign"),
    ],
    ids=["If", "Loop", "Softsign"],
)
def test_what_has_no_rule_stays_float_between_layers(backend, operator, text, reason):
    model = parse(
        f"""(float[3, 1, 4] x, bool flag) => (float[3, 1, 4] y) {{
            a = MatMul(x, w)
            [odd] {text}
            y = MatMul(b, w)
        }}""",
        w=np.eye(4, dtype=np.float32) + normal(4, 4, scale=0.2),
        twice=np.int64(2),
    )
    inputs = normal(3, 1, 4), np.array(True)
    if operator in LACKS.get(backend.name, ()):
        with pytest.raises(calib.BackendError, match=rf"{operator} \(?node 'odd'"):
            quantized_run(backend, model, *inputs)
    else:
        assert assert_close(backend, model, *inputs).float_ops == {"odd": reason}


def test_external_data_from_another_folder(backend, tmp_path):
    path, x = tmp_path / "model.onnx", normal(2, 3, 12, 12)
    onnx.save(small_resnet(), path, save_as_external_data=True, size_threshold=0)
    stored = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert_close(backend, path, x)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == stored


def test_names_that_differ_only_in_punctuation_stay_apart(backend):
    model = parse(
        """(float[4, 4] a, float[4, 4] b, float[4, 4] c) => (float[4, 4] y) {
            p = MatMul(a, u)
            q = MatMul(b, v)
            r = Sub(p, q)
            y = Mul(r, c)
        }""",
        u=(4, 4),
        v=(4, 4),
    )
    names = {"a": "in.0", "b": "in_0", "c": "0", "u": "w.1", "v": "w_1", "y": 'größe "y"'}
    for item in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        item.name = names[item.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    assert_close(backend, model, *(normal(4, 4, seed=seed) for seed in range(3)))
