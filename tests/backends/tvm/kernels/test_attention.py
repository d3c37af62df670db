"""The attention kernels against NumPy. One build takes every length of queries and keys."""

import numpy as np
import pytest
import tvm
from scipy.special import softmax

from calib.backends.tvm.kernels.attention import build_attention
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, INTEGER_DOTS, WIDE_DOTS
from calib.backends.tvm.kernels.integer_attention import Grids, build_integer_attention
from calib.backends.tvm.kernels.matrices import Attention, Layout
from calib.backends.tvm.kernels.wide_attention import build_wide_attention
from calib.backends.tvm.sizes import free_axis
from tests.backends.tvm.kernels.reference import compile_kernel, grid

HEADS, SHARING, DEPTH = 4, 2, 20
LENGTHS = [(0, 3), (1, 1), (1, 43), (4, 8), (5, 5), (15, 22), (33, 33), (50, 71)]


def grouped_heads():
    queries, keys = free_axis("queries"), free_axis("keys")
    rows = Layout(HEADS * queries * DEPTH, (queries * DEPTH, DEPTH, 1))
    size = HEADS // SHARING * keys * DEPTH
    columns, values = (
        Layout(size, (keys * DEPTH, *each), SHARING) for each in ((1, DEPTH), (DEPTH, 1))
    )
    mask = Layout(queries * keys, (0, 1, queries))
    return Attention((HEADS,), queries, keys, DEPTH, DEPTH, 0.3, rows, columns, values, rows, mask)


def attender(kernel, cpu):
    function = compile_kernel(kernel, cpu)["main"]

    def attend(q, k, v, mask):
        lengths = dict(zip(("queries", "keys"), mask.shape, strict=True))
        arrays = [*kernel.constants, q, k, v, mask.T, np.full(q.shape, 77, np.float32)]
        tensors = [tvm.runtime.tensor(each.ravel()) for each in arrays]
        function(*(lengths[size.name] for size in kernel.sizes), *tensors)
        return tensors[-1].numpy().reshape(q.shape)

    return attend


def causal(queries, keys, filler=-np.inf):
    return np.triu(np.full((queries, keys), filler, np.float32), keys - queries + 1)


def shapes(queries, keys):
    return [(HEADS, queries, DEPTH), *[(HEADS // SHARING, keys, DEPTH)] * 2]


def weights_of(q, k, mask):
    return softmax(0.3 * q @ k.repeat(SHARING, 0).swapaxes(1, 2) + mask, axis=-1)


def test_any_lengths_with_a_past_and_rows_that_see_nothing(cpu):
    attend = attender(build_attention(grouped_heads(), FLOAT_DOTS[cpu.name]), cpu)
    for lengths in LENGTHS:
        q, k, v = (
            np.random.default_rng(i).normal(size=x).astype("f")
            for i, x in enumerate(shapes(*lengths))
        )
        finite = causal(*lengths, -3e38)
        finite[1:2] = -3e38  # Such a row weighs all keys alike.
        for mask in (causal(*lengths), finite):
            wanted = weights_of(q, k, mask) @ v.repeat(SHARING, 0)
            np.testing.assert_allclose(attend(q, k, v, mask), wanted, atol=1e-5)
        assert not attend(q, k, v, np.full(lengths, -np.inf, np.float32)).any()


def test_16_bit_products_are_far_finer_than_8_bits(cpu):
    if cpu.name not in WIDE_DOTS:
        pytest.skip("This target keeps float32 products.")
    attend = attender(build_wide_attention(grouped_heads(), cpu.name), cpu)

    def assert_close(q, k, v, mask):
        wanted = weights_of(q, k.astype(float), mask) @ v.repeat(SHARING, 0)
        errors = np.abs(attend(q, k, v, mask) - wanted)
        assert (errors <= 1e-3 * np.ptp(v, axis=(0, 1)) + 1e-5 * np.abs(wanted)).all()

    for lengths in [*LENGTHS, (6, 132), (17, 141), (40, 301)]:
        q, k, v = (
            np.random.default_rng(i).normal(size=x).astype("f")
            for i, x in enumerate(shapes(*lengths))
        )
        finite = causal(*lengths, -3e38)
        finite[1:2] = -3e38
        assert_close(q, k, v, finite)
        assert_close(q, k, v, np.flip(causal(*lengths)))  # Whole blocks of keys are hidden.
        assert not attend(q, k, v, np.full(lengths, -np.inf, np.float32)).any()
    mask, sizes = np.zeros(lengths, np.float32), np.logspace(-3, 3, DEPTH, dtype=np.float32)
    assert_close(q / sizes, (k + 20) * sizes, (v + 5) * sizes, mask)  # Unlike channels.
    assert_close(0 * q, 0 * k, 0 * v + 3, mask)
    padded, junk = mask.copy(), np.where(np.arange(301)[:, None] < 151, 1, 1e6).astype("f")
    padded[:, 151:] = -3e38
    np.testing.assert_array_equal(attend(q, k * junk, v * junk, padded), attend(q, k, v, padded))
    # The largest sums: every level is at an end of its range, and every weight is the top one.
    ends = np.ones_like(k)
    ends[:, -1] = -1
    assert_close(np.ones_like(q), ends, ends, mask)
    mask[:, 0] = 10  # One key takes nearly all the weight, and the others still count.
    assert_close(0 * q, k, ends * np.sign(np.arange(301, dtype="f"))[:, None], mask)


def test_any_lengths_in_8_bits(cpu):
    grids = Grids(grid(0.01, 100), grid(0.01, 150), grid(0.004, 3), grid(0.02, 90))
    attend = attender(build_integer_attention(grouped_heads(), grids, INTEGER_DOTS[cpu.name]), cpu)
    for lengths in LENGTHS:
        levels = [
            np.random.default_rng(i).integers(0, 256, x, np.uint8)
            for i, x in enumerate(shapes(*lengths))
        ]
        pairs = zip(levels, (grids.queries, grids.keys, grids.values), strict=True)
        q, k, v = ((x.astype(int) - each.zero_point) * each.scale for x, each in pairs)
        wanted = np.rint(weights_of(q, k, causal(*lengths)) / 0.004) * 0.004 @ v.repeat(SHARING, 0)
        errors = np.abs(attend(*levels, causal(*lengths)) - wanted)
        assert (errors < 0.02).all()  # A tie may round the other way, once in a while.
        assert (errors > 1e-5).sum() <= 2 * DEPTH
