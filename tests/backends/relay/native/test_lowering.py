"""Relay's own 8-bit kernels for AVX2 overflow, so no integer layer may reach them as it is."""

import numpy as np
import pytest
import tvm
from tvm import relay

from tests.backends.relay.native.targets import WITH_AND_WITHOUT_VNNI, first_output

pytestmark = [pytest.mark.slow, pytest.mark.relay_case]


@WITH_AND_WITHOUT_VNNI
@pytest.mark.parametrize("window", [(), (3, 3)], ids=["dense", "conv2d"])
@pytest.mark.parametrize(
    ("constant", "weight_zero"),
    [(True, 0), (False, 0), (True, -3)],
    ids=["plain", "weights as an input", "weights with a zero-point"],
)
def test_the_largest_sums_are_exact(tmp_path, target, window, constant, weight_zero):
    x, w = np.full((1, 16, *window), 255, np.uint8), np.full((16, 16, *window), 127, np.int8)
    data = relay.var("x", shape=x.shape, dtype="uint8")
    weights = relay.const(w) if constant else relay.var("w", shape=w.shape, dtype="int8")
    grids = map(relay.const, (5, weight_zero, 1.0, 1.0))
    if window:
        sums = relay.qnn.op.conv2d(data, weights, *grids, kernel_size=window, channels=16)
    else:
        sums = relay.qnn.op.dense(data, weights, *grids, units=16)

    inputs = {"x": x} if constant else {"x": x, "w": w}
    got = first_output(tvm.IRModule.from_expr(sums), target, tmp_path, **inputs)

    assert got.ravel().tolist() == [x.size * 250 * (127 - weight_zero)] * 16


@WITH_AND_WITHOUT_VNNI
@pytest.mark.parametrize("window", [1, 3])
def test_a_convolution_with_nothing_fused_behind_it_is_exact(tmp_path, target, window):
    x, w = np.full((1, 3, 7, 7), 127, np.int8), np.full((4, 3, window, window), 127, np.int8)
    sums = relay.nn.conv2d(
        relay.var("x", shape=x.shape, dtype="int8"), relay.const(w), out_dtype="int32"
    )
    got = first_output(tvm.IRModule.from_expr(sums), target, tmp_path, x=x)
    np.testing.assert_array_equal(got, np.full((1, 4, 8 - window, 8 - window), w[0].size * 127**2))
