"""What language models are made of reaches its kernel, however it is spelt."""

import ml_dtypes
import numpy as np
import pytest

from calib.backends.tvm import TvmBackend
from tests.backends.tvm.test_formats import dynamic
from tests.backends.tvm.test_transformers import kinds


def in_blocks(g, shape, axis, size=32):
    levels = g.random.integers(-8, 8, shape).astype(ml_dtypes.int4)
    scales = g.normal(*(-(-n // size) if i == axis else n for i, n in enumerate(shape))) / 30
    return g("DequantizeLinear", levels, scales, axis=axis, block_size=size)


@pytest.fixture
def g(floating):
    floating.opset = 23
    return floating


def test_4_bit_layers_run_before_and_after_the_passes(quantized):
    g = quantized
    g.opset = 21
    x = g("Gemm", g.input(5, 70), in_blocks(g, (40, 70), 1), g.normal(40), transB=1)
    y = dynamic(g, x, [-1], lambda x: g("MatMul", x, in_blocks(g, (40, 9), 0, 16)))
    g.check_both_modules(y)
    assert kinds(g, y) == ["w4", "w4a8"]


def test_blocks_that_no_kernel_takes_are_still_right(g):
    g.check(g("MatMul", g.input(3, 10), in_blocks(g, (10, 4), 0, size=3)))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_tied_table_is_stored_once(quantized, tmp_path, bits):
    g, shape = quantized, (4000, 512)
    g.opset = 21
    table = in_blocks(g, shape, 1) if bits == 4 else g.weights(*shape)
    rows = g("Gather", table, g.input(values=np.array([[3999, 0, -2]])))
    y = g("MatMul", rows, g("Transpose", table, perm=[1, 0]))
    g.check(y)
    TvmBackend().save(g.program(y), path := tmp_path / "model.so")
    assert path.stat().st_size < 1.5 * np.prod(shape) * bits / 8


@pytest.mark.parametrize("queries", [1, 19])
def test_the_attention_operator_with_grouped_heads_and_a_past(g, queries):
    q = g.input(2, 6, queries, 8, name="q")
    k, v = (g.input(2, 2, queries, 8, name=name) for name in "kv")
    past = [g.input(2, 2, 7, 8, name=name) for name in ("past_k", "past_v")]
    sees = g.normal(2, 1, queries, queries + 7) > 0
    sees[..., 0] = True
    outputs = g(
        "Attention", q, k, v, g.input(name="mask", values=sees), *past, outputs=3, is_causal=1
    )
    g.check(*outputs)
    module = TvmBackend().relax_module(g.program(*outputs))
    assert "attention" in kinds(g, outputs[0])
    assert not any("repeat" in each.name_hint for each in module.get_global_vars())


def test_heads_that_torch_repeats_are_read_where_they_lie(g):
    def repeated(name):
        wide = g("Expand", g("Unsqueeze", g.input(2, 2, 9, 8, name=name), [2]), [2, 2, 3, 9, 8])
        return g("Reshape", wide, [2, 6, 9, 8])

    keys = g("Transpose", g("Reshape", repeated("k"), [12, 9, 8]), perm=[0, 2, 1])
    keys = g("Mul", g("Reshape", keys, [2, 6, 8, 9]), 0.6)
    scores = g("MatMul", g("Mul", g.input(2, 6, 1, 8, name="q"), 0.6), keys)
    y = g("MatMul", g("Softmax", scores), repeated("v"))
    g.check(y)
    assert kinds(g, y) == ["attention"]


def root_mean_square(g, x, axis=-1):
    return g("Sqrt", g("Add", g("ReduceMean", g("Pow", x, 2.0), [axis]), 0.1))


NORMS = {
    "operator": lambda g, x, w: g("RMSNormalization", x, w, epsilon=0.1),
    "torch": lambda g, x, w: g("Mul", w, g("Mul", x, g("Reciprocal", root_mean_square(g, x)))),
    "optimum": lambda g, x, w: g("Mul", w, g("Mul", x, g("Div", 1.0, root_mean_square(g, x)))),
    "divided": lambda g, x, w: g("Mul", g("Div", x, root_mean_square(g, x)), w),
}


@pytest.mark.parametrize("spelling", NORMS)
def test_rms_norm(g, spelling):
    y = NORMS[spelling](g, g.input(3, 50, 70), g.normal(70))
    g.check(y)
    assert kinds(g, y) == ["rms_norm"]


def test_what_only_looks_like_rms_norm_is_not_taken_for_it(g):
    x, other = g.input(4, 4), g.input(4, 4, name="other")
    g.check(g("Div", x, root_mean_square(g, x, axis=0)), g("Div", x, root_mean_square(g, other)))


def swapped_halves(g, x, negated):
    halves = [g("Slice", x, [5], [2**62], [-1]), g("Slice", x, [0], [5], [3])]
    halves[negated] = g("Neg", halves[negated])
    return g("Concat", *halves, axis=-1)


@pytest.mark.parametrize("negated", [0, 1])
def test_rotation_as_transformers_spells_it(g, negated):
    x = g("Transpose", g.input(2, 7, 3, 10), perm=[0, 2, 1, 3])
    cosines, sines = (g.input(2, 1, 7, 10, name=name) for name in "cs")
    y = g("Add", g("Mul", x, cosines), g("Mul", swapped_halves(g, x, negated), sines))
    g.check(y)
    assert (kinds(g, y) == ["rotary"]) == (negated == 0)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 7, 12), {}),
        ((2, 7, 36), {"num_heads": 3, "rotary_embedding_dim": 8}),
        ((2, 3, 7, 12), {"interleaved": 1}),
    ],
)
def test_the_rotary_operator(g, shape, options):
    angles = [g.normal(20, options.get("rotary_embedding_dim", 12) // 2) for _ in range(2)]
    positions = g.input(name="positions", values=g.random.integers(0, 20, (2, 7)))
    y = g("RotaryEmbedding", g.input(*shape), *angles, positions, **options)
    g.check(y)
    assert "rotary" in kinds(g, y) or "interleaved" in options


def test_a_gated_block_needs_no_loop_of_its_own(quantized):
    g = quantized
    x = g.input(2, 3, 16)
    gate = g.linear(x, 16, 24)
    y = g("Add", g("Mul", g("Mul", gate, g("Sigmoid", gate)), g.linear(x, 16, 24)), g.normal(24))
    g.check(y)
    assert kinds(g, y) == ["w8", "w8", None]  # That adds what must not be taken for a bias.


def test_the_tanh_gelu_is_fused_across_a_reshape(quantized):
    g = quantized
    x = g("Reshape", g.linear(g.input(6, 16), 16, 24), [2, 3, 24])
    inner = g("Mul", g("Add", x, g("Mul", g("Pow", x, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
    y = g("Mul", g("Mul", x, 0.5), g("Add", g("Tanh", inner), 1.0))
    g.check(y)
    assert kinds(g, y) == ["w8"]
