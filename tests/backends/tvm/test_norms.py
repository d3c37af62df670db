"""LayerNorm runs as one kernel, with the factors and the quantization that follow it."""

import numpy as np
import pytest
import tvm

from calib.backends.tvm.kernels.norm import Norm, build_norm
from calib.backends.tvm.sizes import free_axis
from tests.backends.tvm.kernels.reference import compile_kernel, grid


def operator(g, x, depth=70, **attributes):
    return g("LayerNormalization", x, g.normal(depth), g.normal(depth), **attributes)


def decomposed(g, x):
    centred = g("Sub", x, g("ReduceMean", x, axes=[-1]))
    variance = g("ReduceMean", g("Pow", centred, 2.0), axes=[-1])
    unit = g("Div", centred, g("Sqrt", g("Add", variance, 1e-5)))
    return g("Add", g("Mul", unit, g.normal(70)), g.normal(70))


@pytest.mark.parametrize("spelling", [operator, decomposed])
def test_smoothing_and_rounding_are_fused(quantized, spelling):
    g = quantized
    y = g.grid(g("Mul", spelling(g, g.input(3, 50, 70)), g.normal(70)))
    g.check(y)
    assert g.calls(y) == [("layer_norm", "uint8"), (None, "float32")]


def test_a_result_that_others_read_stays_float(quantized):
    g = quantized
    y = operator(g, g.input(5, 70))
    outputs = (y, g.grid(g("Mul", y, g.normal(70))))
    g.check(*outputs)
    assert ("layer_norm", "float32") in g.calls(*outputs)


def test_other_axes_and_another_tensors_mean_stay_right(floating):
    g = floating
    x, other = g.input(3, 4, 4), g.input(3, 4, 4, name="other")
    shifted = g("Sub", x, g("ReduceMean", other, axes=[-1]))
    size = g("Sqrt", g("Add", g("ReduceMean", g("Mul", shifted, shifted), axes=[-1]), 0.1))
    by_row = g("Mul", operator(g, x, 4), g.normal(4, 1))
    g.check(g("LayerNormalization", x, g.normal(4, 4), axis=1), g("Div", shifted, size), by_row)


def test_any_number_of_rows_far_from_zero(cpu):
    rng = np.random.default_rng(0)
    norm = Norm(*rng.normal(size=(2, 75)), 1e-5, centres=True, grid=grid(0.02, 101))
    kernel = build_norm(free_axis("rows"), norm)
    function = compile_kernel(kernel, cpu)["main"]
    for rows in (0, 1, 7, 333):
        x = rng.normal(300, 1, (1, 1, rows, 75)).astype(np.float32)
        tensors = list(map(tvm.runtime.tensor, [x, *kernel.constants, np.zeros(x.shape, np.uint8)]))
        function(*tensors)
        centred = x - x.mean(-1, float, keepdims=True)
        unit = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
        wanted = ((unit * norm.gains + norm.biases) / 0.02 + 101).clip(0, 255)
        np.testing.assert_allclose(tensors[-1].numpy(), wanted, atol=0.52)
