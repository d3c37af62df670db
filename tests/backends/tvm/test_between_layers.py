"""What only moves values between convolutions is done on bytes, and channels-last."""

import numpy as np
import pytest

import calib
from tests.backends.tvm.graphs import calls
from tests.graphs import normal, parse


def test_layers_round_for_the_pooling_resize_and_concat_after_them(quantized):
    g = quantized
    x = g.grid(g.input(2, 5, 4, 6))
    small, odd = g.conv(x, 19, 5, 1, 1, strides=[2, 2]), g.conv(x, 3, 5, 1, 1)
    pooled = g("MaxPool", small, kernel_shape=[3, 3], pads=[1] * 4)
    large = g("Resize", g("Concat", small, pooled, axis=1), "", np.float32([1, 1, 2, 2]))
    y = g.grid(g.conv(g.grid(g("Concat", odd, large, x, axis=1), scale=0.05), 4, 46, 1, 1))
    g.check(y)
    assert [dtype for _, dtype in g.calls(y)].count("float32") == 1  # The output.


def test_a_tensor_that_is_also_read_in_float_is_not_rounded(quantized):
    g = quantized
    a = g.conv(g.grid(g.input(1, 4, 5, 5)), 6, 4, 1, 1)
    both = g("Concat", a, g("MaxPool", a, kernel_shape=[3, 3], pads=[1] * 4), axis=1)
    g.check(g.grid(both), g.grid(both, scale=0.01), g("Neg", a))


@pytest.mark.parametrize("pixels", [(3, 5), pytest.param((1, 1), marks=pytest.mark.slow)])
def test_a_channel_shuffle_keeps_the_channels_last(floating, pixels):
    g = floating
    halves = g("Reshape", g.conv(g.input(2, 4, *pixels), 14, 4, 1, 1), [2, 2, 7, *pixels])
    shuffled = g("Reshape", g("Transpose", halves, perm=[0, 2, 1, 3, 4]), [2, 14, *pixels])
    y = g("Reshape", g.conv(shuffled, 3, 14, 1, 1), [2, 1, 3, -1])
    g.check(y)
    kinds = [kind for kind, _ in g.calls(y)]
    assert kinds[kinds.index("float32") :][:3] == ["float32", None, "float32"]


def test_layers_before_a_concat_need_no_scales_of_their_own():
    model = parse(
        """(float[1, 4, 5, 5] x) => (float[1, 2, 5, 5] y) {
            a = Conv(x, w)
            left = Relu(a)
            right = Conv(x, v)
            both = Concat<axis = 1>(left, right)
            y = Conv(both, u)
        }""",
        w=(3, 4, 1, 1),
        v=(5, 4, 1, 1),
        u=(2, 8, 1, 1),
    )
    calibration = calib.calibrate(model, normal(4, 4, 5, 5), refine="none")
    module = calib.quantize(model, calibration, "tvm").relax_module()
    assert set(module.attrs["calib.grids"]) == {"x", "both"}
    assert calls(module).count(("int8", "uint8")) == 2


def test_a_large_image_is_reduced_row_by_row(floating):
    g = floating
    x = g.conv(g.input(1, 2, 59, 61), 19, 2, 1, 1)
    g.check(g("GlobalAveragePool", x), g("ReduceMax", x, axes=[2, 3]))


def test_a_last_resize_blends_whole_rows(floating):
    g = floating
    x = g.conv(g.input(2, 4, 5, 3), 7, 4, 1, 1)
    y = g("Resize", x, "", np.float32([1, 1, 4, 4]), mode="linear")
    g.check(y)
    assert [kind for kind, _ in g.calls(y)][-3:] == ["float32", None, None]
