from dataclasses import replace

import numpy as np
import pytest

from calib.backends.tvm.kernels import build_kernel
from calib.backends.tvm.kernels.instructions import WIDE_DOTS
from calib.backends.tvm.kernels.winograd import build_winograd, transform_costs
from calib.backends.tvm.kernels.work import work_of
from calib.backends.winograd import F2, F4
from tests.backends.tvm.kernels.reference import assert_exact, random_layer

TRANSFORMS = pytest.mark.parametrize("transform", [F2, F4], ids=["F2", "F4"])


@pytest.fixture
def wide(cpu):
    if cpu.name not in WIDE_DOTS:
        pytest.skip("This target has no 16-bit dot product.")
    return WIDE_DOTS[cpu.name]


@TRANSFORMS
@pytest.mark.parametrize("groups", [1, 3])
def test_odd_shapes_are_exact(cpu, wide, transform, groups):
    shape, pads = (2, 19, 22, 19 * groups), (0, 1, 2, 0)
    layer = random_layer(shape, 21 * groups, (3, 3), pads=pads, groups=groups)
    assert_exact(build_winograd(layer, wide, transform), cpu, layer)


@TRANSFORMS
def test_the_largest_inputs_and_weights_are_exact(cpu, wide, transform):
    layer = random_layer((3, 6, 6, 112), 16, (3, 3))
    weights = np.full_like(layer.weights, 127)
    weights[1::2] = -128
    layer = replace(layer, weights=weights)
    signs = np.array([1, 0, -1, 0, 1, 0])  # Of the transform's largest row.
    peaks = np.outer(signs, signs)
    x = 255 * np.stack([peaks > 0, peaks < 0, peaks < 2]).astype(np.uint8)
    x = x[..., None].repeat(112, axis=3)
    assert transform.is_exact(weights)
    assert_exact(build_winograd(layer, wide, transform), cpu, layer, x)


def test_sums_that_could_pass_25_bits_get_the_smaller_transform(avx2):
    def products(layer):
        return work_of(build_kernel(layer, avx2).function)["int16"] / 128

    layer = random_layer((1, 28, 28, 128), 128, (3, 3), pads=(1, 1, 1, 1))
    assert products(layer) == 36 / 16
    assert products(replace(layer, weights=np.full_like(layer.weights, 127))) == 16 / 4


@pytest.mark.parametrize("fields", [{"strides": (2, 1)}, {"dilations": (1, 2)}, {"groups": 8}])
def test_other_convolutions_are_left_to_the_direct_kernel(fields):
    layer = random_layer((1, 56, 56, 64), 64, (3, 3), **fields)
    assert not list(transform_costs(layer, WIDE_DOTS["avx2"]))
