"""Our kernels against NumPy. A test builds all its layers as one module, which is quicker."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from tvm import relay

from calib.backends.relay import compiler
from calib.backends.relay.expressions import calls, op_name
from calib.backends.relay.kernels import layer_of
from calib.backends.relay.library import host_target
from calib.backends.relay.lowering import lower
from tests.backends.relay.native.targets import EACH_TARGET, first_output, outputs

pytestmark = pytest.mark.relay_case


@dataclass
class Case:
    method: str
    x: tuple
    w: tuple
    strides: tuple = (1, 1)
    dilation: tuple = (1, 1)
    padding: tuple = (0, 0, 0, 0)
    dtype: str = "uint8"
    large_share: float = 1  # Of the weights. With few, AVX2 multiplies bytes.

    def make(self, name, largest=False):
        """The layer, its input, and its exact sums. `largest` makes them as large as can be."""
        random, limits = np.random.default_rng(0), np.iinfo(self.dtype)
        x = random.integers(limits.min, limits.max + 1, self.x).astype(self.dtype)
        w = random.integers(-128, 128, self.w).astype(np.int8)
        if largest:
            x[:], w[::2], w[1::2] = limits.max, 127, -128
        w[random.random(self.w) > self.large_share] //= 2
        groups, zero = self.x[1] // self.w[1], 7
        layer = relay.qnn.op.conv2d(
            relay.var(name, shape=self.x, dtype=self.dtype),
            *map(relay.const, (w, zero, 0, 1.0, 1.0)),
            kernel_size=self.w[2:],
            channels=self.w[0],
            strides=self.strides,
            dilation=self.dilation,
            padding=self.padding,
            groups=groups,
        )
        return layer, x, self._convolve(x.astype(np.int64) - zero, w, groups)

    def _convolve(self, x, w, groups):
        padded = np.pad(x, [(0, 0), (0, 0), self.padding[::2], self.padding[1::2]])
        spans = (np.array(self.w[2:]) - 1) * self.dilation + 1
        steps = (slice(None, None, step) for step in (*self.strides, *self.dilation))
        windows = sliding_window_view(padded, spans, (2, 3))[(..., *steps)]
        windows = windows.reshape(len(x), groups, -1, *windows.shape[2:])
        sums = np.einsum("ngchwyx,gocyx->ngohw", windows, w.reshape(groups, -1, *w.shape[1:]))
        return sums.reshape(len(x), -1, *sums.shape[3:])


ODD = [
    Case("direct", (2, 3, 29, 23), (37, 3, 7, 5), strides=(2, 1), padding=(3, 1, 2, 4)),
    Case("direct", (1, 15, 6, 7), (3, 5, 2, 3), dilation=(1, 2), padding=(1,) * 4, dtype="int8"),
    Case("depthwise", (2, 19, 31, 11), (19, 1, 5, 3), (2, 2), (1, 2), (2, 1, 1, 2), "int8"),
    Case("winograd-4", (2, 41, 23, 27), (50, 41, 3, 3), padding=(1, 0, 2, 1)),
]
RARER = [
    Case("direct", (1, 1, 1, 1), (1, 1, 1, 1)),
    Case("direct", (1, 67, 5, 9), (33, 67, 1, 1), strides=(2, 2)),
    Case("direct", (1, 4, 5, 5), (8, 1, 3, 3), padding=(4, 4, 4, 4)),
    Case("direct", (3, 22, 9, 11), (38, 11, 2, 3), padding=(1,) * 4, large_share=0.02),
    Case("direct", (1, 8, 40, 41), (128, 8, 1, 1), large_share=0.02),
    Case("depthwise", (1, 3, 1, 3), (3, 1, 1, 3), padding=(0, 1, 0, 1)),
    Case("winograd-2", (1, 150, 5, 10), (145, 150, 3, 3), padding=(1,) * 4, dtype="int8"),
]
DEEPEST = [
    Case("direct", (1, 999, 1, 7), (20, 999, 1, 1), large_share=0.005),
    Case("winograd-4", (1, 112, 16, 16), (48, 112, 3, 3), padding=(1,) * 4),
    Case("winograd-2", (1, 128, 16, 16), (48, 128, 3, 3), padding=(1,) * 4),  # Too large for 4.
    Case("depthwise", (1, 2, 1, 514), (2, 1, 1, 514)),
    Case("direct", (1, 2, 1, 601), (2, 1, 1, 601)),  # Too long for float32.
]


def kernels_of(mod, target="avx2"):
    lowered = calls(lower(tvm.IRModule.from_expr(mod["main"]), host_target(target)))
    return [layer_of(call.attrs) for call in lowered if op_name(call) == "calib.layer"]


def check(cases, target, folder, largest=False):
    names = [f"x{index}" for index in range(len(cases))]
    made = (case.make(name, largest) for name, case in zip(names, cases, strict=True))
    layers, inputs, expected = zip(*made, strict=True)
    mod = tvm.IRModule.from_expr(relay.Tuple(layers))
    assert [each.method for each in kernels_of(mod)] == [case.method for case in cases]
    got = outputs(mod, target, folder, **dict(zip(names, inputs, strict=True)))
    for case, *pair in zip(cases, got, expected, strict=True):
        np.testing.assert_array_equal(*pair, err_msg=str(case))


@pytest.mark.slow
@EACH_TARGET
def test_sums_are_exact_on_odd_shapes(tmp_path, target):
    check(ODD, target, tmp_path)


@pytest.mark.slow
def test_sums_are_exact_on_rarer_shapes(tmp_path):
    check(RARER, "avx2", tmp_path)


@pytest.mark.slow
def test_each_method_is_exact_up_to_the_largest_sums_that_it_takes(tmp_path):
    check(DEEPEST, "avx2", tmp_path, largest=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "instruction"),
    [("avx512-vnni", "vpdpbusd.*zmm"), ("avx-vnni", r"\{vex\}\s+vpdpbusd"), ("avx2", "vpmaddubsw")],
)
def test_the_inner_loop_has_the_instruction_and_spills_nothing(target, instruction):
    layer, _, _ = Case("direct", (1, 512, 12, 10), (64, 512, 1, 1), large_share=0.02).make("x")
    assembly = compiler.build(tvm.IRModule.from_expr(layer), {}, target).get_lib().get_source("asm")
    blocks = re.split(r"\n\.LBB\w+:|\tj\w+\t", assembly)
    loops = [block for block in blocks if len(re.findall(instruction, block)) >= 10]
    assert loops
    assert not any(re.search(r"mov\w+\t%[yz]mm\d+, .*\(", loop) for loop in loops)


def test_only_weights_with_few_large_pairs_are_multiplied_as_bytes():
    def arrays(large_share):
        case = Case("direct", (1, 999, 1, 7), (20, 999, 1, 1), large_share=large_share)
        lowered = lower(tvm.IRModule.from_expr(case.make("x", True)[0]), host_target("avx2"))
        [kernel] = (call for call in calls(lowered) if op_name(call) == "calib.layer")
        return [each.data.numpy() for each in list(kernel.args[0].fields)[2:]]

    _, _, bounds = arrays(0.005)
    assert bounds[-1] > 50  # So the test of the largest sums has repeats.
    assert len(arrays(1)) == 1


def real_layer(x, w, scale=0.01):
    """A dense layer's float result."""
    grids = map(relay.const, (3, 0, 1.0, 1.0))
    sums = relay.qnn.op.dense(x, relay.const(w), *grids, units=len(w))
    return relay.qnn.op.dequantize(sums, relay.const(scale), relay.const(0))


def test_bias_skip_clamp_and_rounding_are_one_kernel(tmp_path):
    random = np.random.default_rng(0)
    x, w = random.integers(0, 256, (9, 21), np.uint8), random.integers(-9, 9, (21, 21), np.int8)
    data, bias = relay.var("x", shape=x.shape, dtype="uint8"), np.arange(21, dtype=np.float32)
    skip = relay.qnn.op.dequantize(data, relay.const(0.25), relay.const(100))
    total = skip + relay.nn.bias_add(real_layer(data, w, 1 / 64), relay.const(bias))
    rounded = relay.qnn.op.quantize(relay.clip(total, -2, 60), relay.const(0.5), relay.const(9))
    mod = tvm.IRModule.from_expr(rounded)

    assert list(map(op_name, calls(lower(mod, host_target("avx2"))))) == ["calib.layer"]
    exact = (x - 100.0) / 4 + (x - 3.0) @ w.T / 64 + bias
    expected = (np.round(exact.clip(-2, 60) * 2) + 9).clip(-128, 127)
    np.testing.assert_array_equal(first_output(mod, "avx2", tmp_path, x=x), expected)


def test_fused_functions_are_accurate_and_a_shared_value_is_still_written(tmp_path):
    x, w = np.arange(256, dtype=np.uint8)[:, None], np.arange(-127, 128, 9, np.int8)[:, None]
    data = relay.var("x", shape=x.shape, dtype="uint8")
    first, second, shared = (real_layer(data, w) for _ in range(3))
    results = [first * relay.sigmoid(first), relay.erf(second), shared, relay.nn.relu(shared)]
    mod = tvm.IRModule.from_expr(relay.Tuple(results))

    assert [each.epilogue[-1][0] for each in kernels_of(mod)] == ["multiply", "erf", "multiply"]
    real = (x - 3.0) @ w.T * 0.01
    expected = [real / (1 + np.exp(-real)), np.vectorize(math.erf)(real), real, real.clip(0)]
    for pair in zip(outputs(mod, "avx2", tmp_path, x=x), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=5e-6, atol=3e-6)
