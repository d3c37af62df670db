import numpy as np
import onnx
import pytest

import calib
from calib.plan.share import multiply_adds
from tests.graphs import normal, parse

X = normal(5, 4, 64)
HEAD = 5 * 4 * 64 * 2  # The multiply-adds of the one layer that is counted as INT8.
ROWS = 5 * 4


def share_beside(nodes, **weights):
    """The head's share, beside nodes that make `z` of `x`."""
    text = f"""(float[5, 4, 64] x) => (float[5, 4, 2] y, float s) {{
        [head] y = MatMul(x, head_weights)
        {nodes}
        s = ReduceMax<keepdims = 0>(z)
    }}"""
    proto = parse(text, head_weights=(64, 2), **weights)
    for domain in {node.domain for node in proto.graph.node} - {""}:
        proto.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    model = calib.load_model(proto)
    statistics = calib.calibrate(model, [X], calibrator="min-max", refine="none").statistics
    work = multiply_adds(model.onnx.graph, {name: each.size for name, each in statistics.items()})
    return work and work["head"] / sum(work.values())


@pytest.mark.parametrize(
    ("nodes", "weights", "work"),
    [
        ("z = LSTM<hidden_size = 8>(x, w, r)", {"w": (1, 32, 64), "r": (1, 32, 8)}, ROWS * 32 * 72),
        (
            'z = GRU<hidden_size = 8, direction = "bidirectional">(x, w, r)',
            {"w": (2, 24, 64), "r": (2, 24, 8)},
            ROWS * 2 * 24 * 72,
        ),
        ("z = RNN<hidden_size = 8>(x, w, r)", {"w": (1, 8, 64), "r": (1, 8, 8)}, ROWS * 8 * 72),
        ('z = Einsum<equation = "...k,khd->...hd">(x, w)', {"w": (64, 3, 7)}, ROWS * 64 * 21),
        ('z = Einsum<equation = "mt,btk->bmk">(w, x)', {"w": (9, 4)}, ROWS * 64 * 9),
        ("z = MatMul(w, x)", {"w": (9, 4)}, ROWS * 64 * 9),
        ("z = MatMul(x, w)", {"w": (5, 64, 7)}, ROWS * 64 * 7),
        ("z = MatMul(x, w)", {"w": (64,)}, ROWS * 64),
        ("f = Flatten(x) z = Gemm<transA = 1>(w, f)", {"w": (5, 3)}, ROWS * 64 * 3),
        ("z = ConvTranspose<strides = [2]>(x, w)", {"w": (4, 6, 3)}, ROWS * 64 * 18),
        ("z = Conv<group = 2>(x, w)", {"w": (6, 2, 3)}, 5 * 6 * 62 * 6),
        (
            "p = Mul(x, w) z = ReduceSum(p, last)",
            {"w": (7, 1, 1, 64), "last": np.array([-1])},
            ROWS * 64 * 7,
        ),
        (
            "f = Flatten(x) i = ArgMax<axis=1, keepdims=0>(f) e = Gather(w, i) z = MatMul(x, e)",
            {"w": (256, 64, 3)},
            ROWS * 64 * 3,
        ),
        ("a = Add(x, w) t = Transpose<perm = [0, 2, 1]>(a) z = MatMul(a, t)", {"w": (4, 64)}, 0),
    ],
)
def test_every_operator_s_work_with_weights_counts(nodes, weights, work):
    assert share_beside(nodes, **weights) == pytest.approx(HEAD / (HEAD + work))


@pytest.mark.parametrize(
    "nodes",
    [
        "z = com.microsoft.FusedMatMul(x, w)",
        'z = Einsum<equation = "btk,km,mn->btn">(x, w, w)',
        """m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m)
        z = If(c) <then_branch = a () => (float[5, 4, 64] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[5, 4, 64] q) { q = Neg(x) }>""",
    ],
)
def test_work_that_cannot_be_counted_makes_the_share_unknown(nodes):
    assert share_beside(nodes, w=(64, 64)) is None
