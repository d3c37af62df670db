import numpy as np
import pytest

from calib.plan.schemes import activation_qparams, round_weights, weight_scales


@pytest.mark.parametrize(
    ("low", "high", "scheme", "scale", "zero_point", "dtype"),
    [
        (-1, 3, "asymmetric", 4 / 255, 64, np.uint8),
        (2, 3, "asymmetric", 3 / 255, 0, np.uint8),
        (-3, -2, "asymmetric", 3 / 255, 255, np.uint8),
        (-5, 3, "symmetric", 5 / 127, 0, np.int8),
        (0, 0, "symmetric", 1 / 127, 0, np.int8),
        (-3.4e38, 3.4e38, "asymmetric", 6.8e38 / 255, 128, np.uint8),
    ],
)
def test_grids(low, high, scheme, scale, zero_point, dtype):
    grid = activation_qparams(low, high, scheme)
    assert (grid.scale, grid.zero_point, grid.dtype) == (np.float32(scale), zero_point, dtype)


def test_the_unsigned_form_is_the_same_grid():
    signed = activation_qparams(-1, 1, "symmetric")
    assert signed.unsigned().zero_point == 128
    assert signed.unsigned().limits == signed.limits


def test_weights_round_per_channel_and_halves_go_to_even():
    weights = np.float32([[127, 0.5, 1.5, 2.5, -0.5], [-254, 1, 3, 5, 7], [0, 0, 0, 0, 0]]).T
    scales = weight_scales(weights, axis=1)
    assert scales.tolist() == [1, 2, 2]
    rounded = round_weights(weights, scales, axis=1).T
    assert rounded.tolist() == [[127, 0, 2, 2, 0], [-127, 0, 2, 2, 4], [0] * 5]
