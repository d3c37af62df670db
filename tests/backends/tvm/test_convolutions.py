"""Transposed and 3-D convolutions, which run on the kernels for plain 2-D ones."""

import pytest

import calib
from calib.backends.tvm.compiler import relax_module
from tests.backends.checks import saved_run
from tests.backends.tvm.graphs import built, kernels
from tests.graphs import normal, parse, run, sqnr


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


TRANSPOSED = [
    (
        (2, 6, 5, 7),
        (6, 5, 3, 4),
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]},
    ),
    ((1, 5, 4, 3), (5, 2, 4, 4), {"group": 5, "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    slow((2, 6, 5, 7), (6, 3, 3, 3), {"group": 2, "strides": [2, 1], "dilations": [3, 2]}),
    slow((1, 3, 9), (3, 7, 2), {"strides": [5], "pads": [6, 7]}),
    slow((1, 1, 4, 4), (1, 1, 3, 3), {"pads": [3, 1, 0, 3]}),
    slow((1, 3, 4, 4), (3, 4, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    slow((1, 3, 3, 3), (3, 2, 3, 3), {"strides": [3, 2], "output_shape": [10, 8]}),
    slow(
        (2, 4, 3, 2, 3), (4, 3, 3, 2, 2), {"group": 2, "strides": [2, 2, 1], "pads": [1, 0, 0] * 2}
    ),
]
VOLUMES = [
    ((2, 5, 4, 5, 6), (7, 5, 3, 3, 3), {"pads": [1, 1, 0, 2, 1, 1], "strides": [2, 1, 1]}),
    ((1, 9, 5, 6, 4), (9, 1, 3, 2, 3), {"group": 9, "pads": [1] * 6, "dilations": [2, 2, 1]}),
    slow(
        (1, 6, 4, 7, 4), (4, 3, 2, 3, 1), {"group": 2, "pads": [0, 1, 0] * 2, "strides": [1, 2, 2]}
    ),
    slow((2, 4, 5, 3, 3), (6, 4, 3, 1, 1), {"pads": [1, 0, 0] * 2, "strides": [2, 1, 1]}),
    slow((2, 4, 3, 5, 5), (6, 4, 1, 3, 3), {"pads": [0, 1, 1] * 2}),
]


def assert_one_kernel(g, y):
    y = g.grid(g("Relu", y))
    g.check(y)
    layers = [each for each in g.calls(y) if each[0]]
    assert layers == [("int8", "uint8") if g.quantized else ("float32", "float32")]


def transposed(g, x, weights, attributes):
    bias = g.normal(weights[1] * attributes.get("group", 1))
    return g("ConvTranspose", g.grid(g.input(*x)), g.weights(*weights, axis=1), bias, **attributes)


@pytest.mark.parametrize(("x", "weights", "attributes"), TRANSPOSED)
def test_transposed_convolution(quantized, x, weights, attributes):
    assert_one_kernel(quantized, transposed(quantized, x, weights, attributes))


@pytest.mark.parametrize(("x", "weights", "attributes"), VOLUMES)
def test_convolution_of_a_volume(quantized, x, weights, attributes):
    g = quantized
    assert_one_kernel(g, g.conv(g.grid(g.input(*x)), *weights, **attributes))


@pytest.mark.slow
def test_every_instruction_set(quantized, cpu):
    g = quantized
    volume = transposed(g, (1, 4, 2, 3, 5), (4, 3, 3, 2, 2), {"strides": [2, 2, 1]})
    program = g.program(g.grid(g.conv(g.grid(volume), 3, 1, 3, 3, 3, group=3, pads=[1] * 6)))
    module = relax_module(program.graph, program.inputs, cpu)
    g.assert_close(built(module)(list(g.feeds.values())), g.expected())


def test_what_differs_between_phases_is_done_after_the_kernel(floating):
    g = floating
    x, weights = g.input(2, 4, 3, 3), g.weights(4, 5, 2, 2)
    skip, mask = g.input(2, 5, 6, 6, name="skip"), g.input(2, 1, 6, 6, name="mask")
    a, b = (g("ConvTranspose", x, weights, strides=[2, 2]) for _ in range(2))
    g.check(g("Relu", g("Add", a, skip)), g("Mul", b, mask))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["w8a8", "w8a8-dynamic", "w8a16", "w8"])
def test_each_format_has_a_kernel_for_any_size(format):
    model = parse(
        """(float[N, 4, D, H, W] x) => (float[N, 6, ?, ?, ?] y) {
            a = Conv<pads = [1, 1, 1, 1, 1, 1]>(x, plain)
            sum = Add(a, x)
            y = ConvTranspose<group = 2, strides = [2, 2, 2], pads = [1, 0, 0, 0, 0, 1]>(sum, up, b)
        }""",
        plain=(4, 4, 3, 3, 3),
        up=(4, 3, 3, 2, 2),
        b=(6,),
    )
    calibration = calib.calibrate(
        model, [normal(2, 4, 4, 5, 6)], calibrator="min-max", formats=format
    )
    quantized = calib.quantize(model, calibration, "tvm")
    kind = "int8" if "w8a8" in format else format
    assert kernels(quantized.relax_module("before")) == [kind] * 2
    x = normal(3, 4, 2, 7, 3, seed=1, scale=0.7)
    assert sqnr(run(model, x)[0], saved_run(quantized, "tvm", x)[0]) > 28
