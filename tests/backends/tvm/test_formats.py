"""Each format has a kernel, which holds the activation and writes what the next layer reads."""

import numpy as np
import pytest

BYTES, WORDS, FLOATS = (None, "uint8"), (None, "int16"), (None, "float32")


def dynamic(g, x, axes, layer):
    """The layer, on an input that has a scale for each row or sample."""
    sizes = g("Abs", x)
    largest = g("ReduceMax", sizes, axes) if g.opset >= 18 else g("ReduceMax", sizes, axes=axes)
    largest = g("Max", largest, 1e-20)
    return g("Mul", layer(g.grid(g("Div", x, largest), 1 / 127, 128)), largest)


def test_a_layer_writes_the_format_that_the_next_one_reads(quantized):
    g = quantized
    x = g.conv(g.grid(g.input(2, 3, 7, 5)), 9, 3, 3, 3, pads=[1] * 4)
    skip = g.wide_grid(x)
    x = g.conv(skip, 9, 1, 3, 3, group=9, pads=[1] * 4)
    x = g.wide_grid(g("Add", g.conv(x, 9, 9, 1, 1), skip))
    y = g.grid(g.conv(x, 5, 9, 1, 1))
    g.check(y)
    layers = [("int8", "int16"), ("w8a16", "float32"), ("w8", "int16"), ("w8a16", "uint8")]
    assert g.calls(y) == [BYTES, *layers, FLOATS]


def test_16_bits_saturate_outside_a_layer(quantized):
    g = quantized
    y = g.linear(g.wide_grid(g.input(5, 7, free_batch=True), 2**-15), 7, 3)
    g.check(y)
    assert g.calls(y) == [WORDS, ("w8a16", "float32")]


def test_dynamic_rows_keep_their_bias_residual_and_activation(quantized):
    g = quantized
    x = g.input(values=g.normal(2, 3, 8) * np.float32([[0], [1], [5]]))
    product = dynamic(g, x, [-1], lambda x: g("MatMul", x, g.weights(8, 8, axis=1)))
    y = g("HardSwish", g("Add", g("Add", product, g.normal(8)), x))
    g.check(y)
    assert g.calls(y) == [("int8", "float32")]


@pytest.mark.parametrize(("inputs", "groups"), [(6, 1), (1, 6)])
def test_dynamic_samples(quantized, inputs, groups):
    g = quantized
    x = g.conv(g.input(values=g.normal(2, 3, 5, 7) * np.float32([[[[1]]], [[[9]]]])), 6, 3, 1, 1)
    weights = g.weights(6, inputs, 3, 3)
    product = dynamic(g, x, [1, 2, 3], lambda x: g("Conv", x, weights, group=groups))
    y = g("Relu", g("Add", product, g.normal(6, 1, 1)))
    g.check(y)
    assert g.calls(y)[1:] == [("w8", "float32"), FLOATS, BYTES, ("int8", "float32"), FLOATS]


def test_factors_that_the_kernel_cannot_take_are_still_applied(quantized):
    g = quantized
    x = g.input(2, 4, 3, 3)
    by_column, by_channel = g("ReduceMax", x, axes=[1, 2]), g("ReduceMax", x, axes=[2, 3])
    g.check(
        *(g("Mul", g("Conv", x, g.weights(4, 4, 1, 1)), each) for each in (by_column, by_channel)),
        g("Mul", g.conv(x, 4, 4, 1, 1), g("ReduceMax", x, axes=[1, 2, 3])),  # After the bias.
    )


ACTIVATIONS = {
    "silu": lambda g, x: g("Mul", g("Sigmoid", x), x),
    "hard-swish": lambda g, x: g("Mul", x, g("HardSigmoid", x, alpha=1 / 6)),
    "by-clip": lambda g, x: g("Div", g("Mul", x, g("Clip", g("Add", x, 3.0), 0.0, 6.0)), 6.0),
    "clip": lambda g, x: g("Clip", x, 0.0, 1.0),
    "clip-by-channel": lambda g, x: g("Min", g("Relu", x), np.abs(g.normal(9))),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_its_gains_are_fused(graph, name):
    g = graph
    x = g("Add", g.linear(g.grid(g.input(5, 9)), 9, 9), g.input(5, 9, name="skip"))
    y = g.grid(g("Mul", ACTIVATIONS[name](g, x), g.normal(9)))
    g.check(y)
    assert g.calls(y) == (
        [BYTES, ("int8", "uint8"), FLOATS] if g.quantized else [("float32", "float32")]
    )


def test_what_follows_an_activation_is_not_put_before_it(floating):
    g = floating
    x, silu = g.input(5, 9), ACTIVATIONS["silu"]
    shared = g.linear(x, 9, 9)
    g.check(
        g("Add", silu(g, g.linear(x, 9, 9)), x),
        g("Add", silu(g, g.linear(x, 9, 9)), g.normal(9)),
        silu(g, g("Relu", g.linear(x, 9, 9))),
        g("Add", silu(g, shared), shared),
    )
