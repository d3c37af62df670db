"""Attention runs as one kernel, and GELU inside the layer before it."""

import numpy as np
import pytest

from calib.backends.tvm.cpu import NAMES, Cpu, find_cpu

TARGETS = [name for name in NAMES if find_cpu(name).runs_here]


def heads(g, name, batch, tokens, count, depth, perm=(0, 2, 1, 3)):
    return g("Transpose", g.input(batch, tokens, count, depth, name=name), perm=perm)


def attention(g, queries=37, keys=37, outputs=8, mask=None, guarded=False):
    q, v = heads(g, "q", 2, queries, 3, 8), heads(g, "v", 2, keys, 3, outputs)
    scores = g("Div", g("MatMul", q, heads(g, "k", 2, keys, 3, 8, (0, 2, 3, 1))), 0.7)
    weights = g("Softmax", scores if mask is None else g("Add", mask, scores))
    if guarded:
        weights = g("Where", g("IsNaN", weights), 0.0, weights)
    return g("Transpose", g("MatMul", weights, v), perm=[0, 2, 1, 3])


def kinds(g, y):
    return [kind for kind, _ in g.calls(y)]


@pytest.mark.parametrize("target", TARGETS)
def test_attention_is_one_kernel_on_every_target(floating, target):
    y = attention(floating, outputs=43)
    floating.check(y, target=target)
    assert kinds(floating, y) == ["attention"]


@pytest.mark.parametrize(
    ("queries", "keys", "shape"),
    [(1, 9, (2, 1, 1, 9)), (5, 1, (5, 1)), (35, 11, (2, 1, 35, 11)), (3, 6, (3, 3, 6))],
)
def test_masks_of_any_shape(floating, queries, keys, shape):
    g = floating
    values = np.where(g.normal(*shape) > 0, np.float32(-3.4e38), g.normal(*shape))
    y = attention(g, queries, keys, mask=g.input(name="mask", values=values))
    g.check(y)
    assert "attention" in kinds(g, y)


@pytest.mark.parametrize("kept", [0, 1])
def test_a_mask_that_replaces_scores_is_fused_too(floating, kept):
    g = floating
    x, mask = g.input(2, 9, 4), g.input(name="mask", values=g.normal(2, 1, 9) > 0)
    scores = g("MatMul", x, g("Transpose", x, perm=[0, 2, 1]))

    def attend(filler):
        branches = (filler, scores) if kept else (scores, filler)
        return g("MatMul", g("Softmax", g("Where", mask, *branches)), x)

    fused, mild = attend(-3.4e38), attend(-2.0)
    g.check(fused, mild)
    assert "attention" in kinds(g, fused)
    assert "attention" not in kinds(g, mild)


@pytest.mark.parametrize("regrouped", [False, True])
def test_a_bias_and_a_mask_are_fused_as_one(floating, regrouped):
    g = floating
    q, k, v = (g.input(6, 2, 5, 5, name=name) for name in "qkv")
    scores = g("Add", g("MatMul", q, k), g.normal(2, 5, 5))
    if regrouped:  # As Swin does, to give each window of a sample its own mask.
        windows = g("Add", g("Reshape", scores, [2, 3, 2, 5, 5]), g.normal(3, 1, 5, 5))
        scores = g("Reshape", windows, [6, 2, 5, 5])
    else:
        scores = g("Add", g.input(6, 1, 1, 5, name="mask"), scores)
    y = g("MatMul", g("Softmax", scores), v)
    g.check(y)
    assert "attention" in kinds(g, y)


def integer_attention(g, queries, keys, depth, outputs, weight_zero=0):
    q = g.grid(heads(g, "q", 2, queries, 3, depth), 1 / 40, 100)
    k = g.grid(heads(g, "k", 2, keys, 3, depth, (0, 2, 3, 1)), 1 / 50, 150)
    v = g.grid(heads(g, "v", 2, keys, 3, outputs), 1 / 60, 90)
    scores = g("Add", g("MatMul", q, k), g.input(2, 1, 1, keys, name="mask"))
    return g("MatMul", g.grid(g("Softmax", scores), 1 / 300, weight_zero), v)


@pytest.mark.parametrize("form", [(37, 39, 8, 43, 128), (1, 2, 4, 3), (32, 16, 64, 64)], ids=str)
def test_rounded_attention_is_one_integer_kernel(quantized, cpu, monkeypatch, form):
    monkeypatch.setattr("calib.backends.tvm.cpu.find_cpu", lambda target: cpu)
    monkeypatch.setattr(Cpu, "runs_here", True)
    y = integer_attention(quantized, *form)
    quantized.check(y)
    assert "int8 attention" in kinds(quantized, y)


def test_rounded_attention_of_an_odd_depth_is_still_right(quantized):
    quantized.check(integer_attention(quantized, 5, 7, 3, 4))


def test_a_query_with_every_key_masked_gives_zeros(floating):
    causal = np.triu(np.full((6, 6), -np.inf, np.float32))
    y = attention(floating, 6, 6, mask=causal, guarded=True)
    floating.check(y)
    assert "attention" in kinds(floating, y)


def test_keys_and_values_may_be_shared_by_all_heads(floating):
    g = floating
    scores = g("MatMul", g.input(4, 5, 6, name="q"), g.input(6, 7, name="k"))
    y = g("MatMul", g("Softmax", scores), g.input(1, 7, 3, name="v"))
    g.check(y)
    assert kinds(g, y) == ["attention"]


def test_weights_that_others_read_or_another_axis_stay_right(floating):
    g = floating
    x = g.input(2, 4, 4)
    weights = g("Softmax", g("MatMul", x, x))
    across = g("Softmax", g("MatMul", x, x), axis=1)
    g.check(weights, g("MatMul", weights, x), g("MatMul", across, x))


def self_attention(g, q, k, v):
    return g("MatMul", g("Softmax", g("Mul", g("MatMul", q, k), 0.3)), v)


@pytest.mark.parametrize(("tokens", "depth", "wide"), [(37, 10, False), (3, 7, True)])
def test_attention_rounds_its_merged_heads_itself(quantized, tokens, depth, wide):
    g = quantized
    q, v = (heads(g, name, 2, tokens, 3, depth) for name in "qv")
    y = self_attention(g, q, heads(g, "k", 2, tokens, 3, depth, (0, 2, 3, 1)), v)
    merged = g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), [2, tokens, -1])
    y = (g.wide_grid if wide else g.grid)(g("Mul", merged, g.normal(3 * depth)))
    g.check(y)
    assert ("attention", "int16" if wide else "uint8") in g.calls(y)


def split_along_channels(g, x):
    parts = (g("Reshape", each, [2, 9, 3, 4]) for each in g("Split", x, axis=2, outputs=3))
    orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    return [g("Transpose", each, perm=order) for each, order in zip(parts, orders, strict=True)]


def stacked(g, x, pick):
    stack = g("Transpose", g("Reshape", x, [2, 9, 3, 3, 4]), perm=[2, 0, 3, 1, 4])
    q, k, v = pick(stack)
    return q, g("Transpose", k, perm=[0, 1, 3, 2]), v


JOINT_PROJECTIONS = {
    "split": split_along_channels,
    "indexed": lambda g, x: stacked(g, x, lambda y: [g("Gather", y, i) for i in range(3)]),
    "squeezed": lambda g, x: stacked(
        g,
        x,
        lambda y: [g("Gather", g("Squeeze", g("Unsqueeze", y, [2]), [2]), i) for i in range(3)],
    ),
    "unbound": lambda g, x: stacked(
        g, x, lambda y: [g("Squeeze", each, [0]) for each in g("Split", y, outputs=3)]
    ),
}


@pytest.mark.parametrize("spelling", JOINT_PROJECTIONS)
def test_attention_reads_a_joint_projection_in_place(floating, spelling):
    g = floating
    y = self_attention(g, *JOINT_PROJECTIONS[spelling](g, g.linear(g.input(2, 9, 5), 5, 36)))
    y = g("Transpose", y, perm=[0, 2, 1, 3])
    g.check(y)
    assert kinds(g, y) == ["float32", "attention"]


def test_slices_that_cannot_be_read_in_place_stay_right(floating):
    g = floating
    x = g.input(2, 12, 16)
    q = g("Slice", x, [1], [16], [2], [2])
    k = g("Reshape", g("Slice", x, [-8], [99], [2]), [2, 8, 12])
    g.check(self_attention(g, q, k, g("Slice", x, [2], [7], [-1])))


def erf_term(g, x):
    return g("Add", g("Erf", g("Div", x, 2**0.5)), 1.0)


SPELLINGS = {
    "torch": lambda g, x: g("Mul", g("Mul", x, erf_term(g, x)), 0.5),
    "half-first": lambda g, x: g("Mul", g("Mul", 0.5, x), erf_term(g, x)),
    "operator": lambda g, x: g("Gelu", x),
    "smoothed": lambda g, x: g("Mul", g("Gelu", x), np.linspace(1, 3, 40, dtype=np.float32)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_gelu_before_rounding_is_fused(quantized, spelling):
    g = quantized
    g.opset = 20
    y = g.grid(SPELLINGS[spelling](g, g.linear(g.grid(g.input(9, 16)), 16, 40)))
    g.check(y)
    assert g.calls(y) == [(None, "uint8"), ("int8", "uint8"), (None, "float32")]


def test_what_only_looks_like_gelu_is_not_taken_for_it(quantized):
    g = quantized
    x, other = (g.linear(g.grid(g.input(9, 16, name=name)), 16, 8) for name in "ab")
    g.check(
        g.grid(g("Mul", g("Mul", x, erf_term(g, x)), 0.6)),
        g.grid(g("Mul", g("Mul", other, erf_term(g, x)), 0.5)),
    )
