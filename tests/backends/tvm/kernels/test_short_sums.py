from dataclasses import replace

import numpy as np
import pytest

from calib.backends.tvm.kernels.direct import build_direct, weight_matrices
from calib.backends.tvm.kernels.instructions import SHORT_SUM_DOT
from calib.backends.tvm.kernels.short_sums import ShortSumPanels
from tests.backends.tvm.kernels.reference import assert_exact, grid, random_layer


def assert_exact_with_short_sums(cpu, layer, x):
    panels = ShortSumPanels(weight_matrices(layer, SHORT_SUM_DOT.width), SHORT_SUM_DOT)
    assert_exact(build_direct(layer, panels), cpu, layer, x.astype(np.uint8))


@pytest.mark.parametrize("weight", [127, -128, 77])
def test_inputs_parallel_to_the_weights_never_overflow(avx2, weight):
    """There the bound is tight. Each tile has one level of input, so that some lie just at it."""
    layer = random_layer((1, 256, 4, 64), 16, input_grid=grid(1.0, 0))
    layer = replace(layer, weights=np.full_like(layer.weights, weight))
    x = np.broadcast_to(np.arange(256)[:, None, None], layer.input_shape)
    assert_exact_with_short_sums(avx2, layer, x)


@pytest.mark.parametrize(
    ("shape", "outputs", "size", "fields"),
    [
        ((1, 9, 11, 67), 21, (1, 1), {}),
        ((1, 9, 11, 299), 16, (1, 1), {}),
        ((2, 9, 7, 38), 6, (3, 3), {"groups": 2, "pads": (1, 0, 2, 1), "strides": (2, 1)}),
    ],
)
def test_blocks_on_every_list_add_up(avx2, shape, outputs, size, fields):
    layer = random_layer(shape, outputs, size, input_grid=grid(1.0, 9), **fields)
    rng = np.random.default_rng(0)
    layer.weights[::3] = rng.choice([-128, 127], layer.weights[::3].shape)
    sizes = np.geomspace(4, 200, shape[1])[:, None, None]
    assert_exact_with_short_sums(avx2, layer, (rng.exponential(size=shape) * sizes).clip(0, 255))
