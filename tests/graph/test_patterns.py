"""The patterns on ONNX graphs. tests/backends/tvm has them on Relax."""

import numpy as np
import onnx_ir as ir
import pytest

from calib.graph.patterns import OnnxView, as_attention, find_gelu
from tests.graphs import parse

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "root": 2**0.5, "four": 4, "minus": -1}


def graph_of(nodes):
    text = f"(float[2, 4, 4] x, float[2, 4, 4] m, bool[4] keep) => (float[2, 4, 4] y) {{ {nodes} }}"
    numbers = {name: np.float32(number) for name, number in NUMBERS.items()}
    return ir.from_proto(parse(text, opset=20, w=(4, 4), **numbers)).graph


ERF = "a = Div(x, root) b = Erf(a) c = Add(b, one)"


@pytest.mark.parametrize(
    ("nodes", "reads"),
    [
        ("y = Gelu(x)", 1),
        (f"{ERF} d = Mul(x, c) y = Mul(d, half)", 2),
        (f"{ERF} d = Mul(half, x) y = Mul(c, d)", 2),
        ('y = Gelu<approximate = "tanh">(x)', None),
        (f"{ERF} d = Mul(x, c) y = Mul(d, four)", None),
        (f"{ERF} d = Mul(m, c) y = Mul(d, half)", None),
    ],
)
def test_gelu(nodes, reads):
    graph = graph_of(nodes)
    assert find_gelu(OnnxView(), graph.outputs[0]) == (reads and (graph.inputs[0], reads))


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("p = Softmax(s)", (1, [])),
        ("a = Div(s, four) b = Add(m, a) p = Softmax(b)", (0.25, ["b"])),
        (
            "a = Mul(half, s) b = Add(a, m) c = Where(keep, b, minus) p = Softmax(c)",
            (0.5, ["b", "c"]),
        ),
        ("a = Softmax(s) b = IsNaN(a) p = Where(b, zero, a)", (1, [])),
        ("a = Softmax(s) b = IsNaN(a) p = Where(b, one, a)", None),
        ("a = Mul(s, minus) p = Softmax(a)", None),
        ("a = Relu(s) b = Add(s, a) p = Softmax(b)", None),
        ("a = MatMul(x, w) p = Softmax(a)", None),
    ],
)
def test_attention(nodes, wanted):
    found = as_attention(graph_of(f"s = MatMul(x, x) {nodes} y = MatMul(p, x)")[-1])
    assert wanted == (found and (found.scores.factor, [each.name for each in found.scores.masked]))
