"""Relay's own 8-bit kernels for AVX2 overflow, so no integer layer may reach them as it is."""

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib.graph_executor import GraphModule

from calib.backends.relay.compiler import build

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", [None, "avx2"])
@pytest.mark.parametrize("window", [(), (3, 3)], ids=["dense", "conv2d"])
@pytest.mark.parametrize(
    ("constant", "weight_zero"),
    [(True, 0), (False, 0), (True, -3)],
    ids=["plain", "weights as an input", "weights with a zero-point"],
)
def test_the_largest_sums_are_exact(target, window, constant, weight_zero):
    x, w = np.full((1, 16, *window), 255, np.uint8), np.full((16, 16, *window), 127, np.int8)
    data = relay.var("x", shape=x.shape, dtype="uint8")
    weights = relay.const(w) if constant else relay.var("w", shape=w.shape, dtype="int8")
    grids = map(relay.const, (5, weight_zero, 1.0, 1.0))
    if window:
        sums = relay.qnn.op.conv2d(data, weights, *grids, kernel_size=window, channels=16)
    else:
        sums = relay.qnn.op.dense(data, weights, *grids, units=16)

    graph = GraphModule(build(tvm.IRModule.from_expr(sums), {}, target)["default"](tvm.cpu()))
    graph.run(x=x, **{} if constant else {"w": w})

    assert graph.get_output(0).numpy().ravel().tolist() == [x.size * 250 * (127 - weight_zero)] * 16
