"""Conv, Gemm and MatMul become kernels that hold their bias, residual, clamp and rounding."""

import numpy as np
import pytest

from calib.backends.tvm.backend import TvmBackend
from tests.backends.tvm.graphs import SCALE

INTEGER, TO_FLOAT = ("int8", "uint8"), ("int8", "float32")
BYTES, FLOATS = (None, "uint8"), (None, "float32")


@pytest.mark.parametrize(
    ("shape", "weights", "attributes"),
    [
        ((2, 3, 9, 7), (5, 3, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 6, 8, 7), (4, 3, 3, 3), {"group": 2, "dilations": [2, 1], "auto_pad": "VALID"}),
        ((1, 8, 6, 7), (8, 1, 3, 2), {"group": 8, "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((2, 3, 10), (4, 3, 3), {"strides": [2], "auto_pad": "SAME_LOWER"}),
        ((1, 3, 11), (4, 3, 2), {"pads": [2, 1], "dilations": [3]}),
    ],
)
def test_convolutions(quantized, shape, weights, attributes):
    g = quantized
    y = g.grid(g.conv(g.grid(g.input(*shape)), *weights, **attributes))
    g.check(y)
    assert g.calls(y) == [BYTES, INTEGER, FLOATS]


def resnet(g):
    x = g.grid(g.input(2, 3, 18, 14))
    x = g.grid(g("Relu", g.conv(x, 16, 3, 3, 3, pads=[1] * 4)), zero_point=128)
    x = g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.grid(x, zero_point=128)
    x = g.grid(g("Relu", g("Add", g.conv(x, 16, 16, 1, 1), x)), zero_point=0)
    x = g.grid(g("Clip", g("Add", g.conv(x, 8, 16, 1, 1), g.conv(x, 8, 16, 1, 1)), -0.5, 2.0))
    x = g.grid(g("Flatten", g.grid(g("GlobalAveragePool", x))))
    return g("Gemm", x, g.weights(5, 8), g.normal(5), transB=1)


def test_a_residual_network(graph):
    graph.check(resnet(graph))


def test_a_residual_network_stays_in_8_bits_and_in_one_layout(quantized):
    stem, pool, block, projection = [BYTES, INTEGER], [BYTES], [INTEGER], [TO_FLOAT, INTEGER]
    assert quantized.calls(resnet(quantized)) == stem + pool + block + projection + pool + [
        TO_FLOAT
    ]


def test_float_layers_fuse_in_the_same_way(floating):
    layer = ("float32", "float32")
    expected = [FLOATS, layer, FLOATS, layer, layer, layer, FLOATS, layer]
    assert floating.calls(resnet(floating)) == expected


def test_a_result_is_read_both_before_and_after_rounding(quantized):
    g = quantized
    y = g("Relu", g.conv(g.grid(g.input(1, 4, 5, 5)), 6, 4, 1, 1))
    g.check(y, g("Sigmoid", y), g.conv(g.grid(y), 3, 6, 1, 1))


def test_what_cannot_be_fused_is_still_computed(graph):
    g = graph
    x = g.grid(g.input(1, 4, 4, 4))
    shared = g.conv(x, 4, 4, 1, 1)
    g.check(
        g("Add", g("Relu", g.conv(x, 4, 4, 1, 1)), x),
        g("Add", g.conv(x, 4, 4, 1, 1), g.normal(4)),  # Along the width, not the channels.
        g("Add", g.conv(x, 4, 4, 4, 4), x),  # Broadcast.
        g("Clip", g("Relu", g.conv(x, 4, 4, 1, 1)), "", 0.5),
        g("Add", shared, shared),
    )


@pytest.mark.parametrize("bias", [(), (1, 5), (5, 1), (5, 5)])
def test_gemm(quantized, bias):
    g = quantized
    x = g.grid(g.input(7, 5))
    y = g("Gemm", x, g.weights(7, 5, axis=1), g.normal(*bias), transA=1, alpha=0.5, beta=2.0)
    g.check(y)
    assert TO_FLOAT in g.calls(y)


@pytest.mark.parametrize("shape", [(7,), (2, 3, 2, 7)])
def test_matmul_of_any_rank(quantized, shape):
    g = quantized
    y = g.grid(g("Relu", g.linear(g.grid(g.input(*shape)), 7, 9)))
    g.check(y)
    assert g.calls(y) == [BYTES, INTEGER, FLOATS]


def test_a_bias_that_is_an_input(floating):
    g = floating
    g.check(g("Conv", g.input(1, 3, 4, 4), g.weights(4, 3, 1, 1), g.input(4, name="bias")))


def test_a_layer_with_one_float_factor_runs_in_float(quantized):
    g = quantized
    x = g.input(3, 6)
    g.check(g("MatMul", x, g.weights(6, 4, axis=1)), g("MatMul", g.grid(x), g.normal(6, 4)))


def test_squeeze_and_excite_needs_no_transposition(quantized):
    g = quantized
    x = g.conv(g.grid(g.input(2, 3, 6, 6)), 16, 3, 1, 1)
    x = g("Mul", x, g("Sigmoid", x))
    gate = g.conv(g.grid(g("ReduceMean", x, axes=[2, 3])), 16, 16, 1, 1)
    y = g.conv(g.grid(g("Mul", x, g("HardSigmoid", gate))), 4, 16, 6, 6)
    g.check(y)
    assert g.calls(y) == [BYTES, TO_FLOAT, BYTES, TO_FLOAT, BYTES, TO_FLOAT]


@pytest.mark.slow
def test_a_transformer_block(graph):
    g = graph
    ids = g.input(name="ids", values=np.arange(14).reshape(2, 7) % 5, free_batch=True)
    mask = g.input(name="mask", values=np.arange(14).reshape(2, 7) < 11, free_batch=True)
    x = g("Gather", g.normal(5, 32), ids)
    normed = g.grid(g("LayerNormalization", x, g.normal(32), g.normal(32)))
    split = g("Concat", g("Shape", normed, end=2), [2, 16], axis=0)
    q, k, v = (
        g("Transpose", g("Reshape", g.linear(normed, 32, 32), split), perm=perm)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = g("Where", g("Unsqueeze", mask, [1, 2]), g("Div", g("MatMul", q, k), 4.0), -np.inf)
    mixed = g("Transpose", g("MatMul", g("Softmax", scores), v), perm=[0, 2, 1, 3])
    merged = g.grid(g("Reshape", mixed, [0, 0, -1]))
    g.check(merged)
    x = g("Add", g.linear(merged, 32, 32), x)
    hidden = g.linear(g.grid(x), 32, 48)
    gelu = g("Mul", g("Mul", hidden, g("Add", g("Erf", g("Div", hidden, 2**0.5)), 1.0)), 0.5)
    y = g("Add", x, g.linear(g.grid(gelu), 48, 32))
    if g.quantized:
        with TvmBackend().open(g.program(y), threads=2) as run:
            [actual], [wanted] = run(list(g.feeds.values())), g.expected()
        # A near tie in `merged` that rounds the other way moves all of that token's later values.
        assert np.isclose(actual, wanted, atol=1e-4).all(axis=-1).mean() > 0.7
        np.testing.assert_allclose(actual, wanted, atol=3 * SCALE)
    else:
        g.check(y)
    layers = [layer for layer, _ in g.calls(y) if layer]
    dense = ["int8" if g.quantized else "float32"]
    assert layers == ["layer_norm", *dense * 3, "attention", *dense * 3]
