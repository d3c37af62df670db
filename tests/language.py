"""A language model of one block, whose output layer is tied to its table, and texts for it."""

import numpy as np
from scipy.special import log_softmax

from tests.graphs import normal, parse

WORDS, WIDTH = 160, 64


def language_model(loudness=1.0, offset=0.0):
    """Two channels of its last norm are `loudness` times as loud. The rest have an `offset`."""
    table = normal(WORDS, WIDTH, scale=0.2)
    table[:, 2:] -= table[:, 2:].mean(axis=1, keepdims=True)  # So the offset moves no logit.
    gamma, beta = np.ones(WIDTH, np.float32), np.zeros(WIDTH, np.float32)
    gamma[:2], table[:, :2], beta[2:] = loudness, table[:, :2] / loudness, offset
    return parse(
        f"""(int64[N, T] input_ids, float[N, P, {WIDTH}] past)
            => (float[N, T, {WORDS}] logits, float[N, L, {WIDTH}] cache) {{
            [embed] rows = Gather(table, input_ids)
            first = LayerNormalization(rows, ones, zeros)
            [gate] a = MatMul(first, w1)
            [up] b = MatMul(first, w2)
            open = Sigmoid(a)
            gated = Mul(open, b)
            [down] c = MatMul(gated, w3)
            cache = Concat<axis = 1>(past, c)
            sum = Add(rows, c)
            last = LayerNormalization(sum, gamma, beta)
            columns = Transpose(table)
            [head] logits = MatMul(last, columns)
        }}""",
        table=table,
        ones=np.ones(WIDTH, np.float32),
        zeros=np.zeros(WIDTH, np.float32),
        gamma=gamma,
        beta=beta,
        w1=(WIDTH, 96),
        w2=normal(WIDTH, 96, scale=0.1) * np.float32([20] * 3 + [1] * 93),
        w3=normal(96, WIDTH, scale=1.0) / np.float32([[20]] * 3 + [[1]] * 93),
    )


def text(rows=4, length=32, seed=0):
    tokens = np.random.default_rng(seed).integers(WORDS, size=(rows, length))
    return [tokens, np.zeros((rows, 0, WIDTH), np.float32)]


def texts(count=8):
    return [dict(zip(["input_ids", "past"], text(seed=n), strict=True)) for n in range(count)]


def divergence(wanted, got):
    wanted, got = (log_softmax(x.astype(np.float64), axis=-1) for x in (wanted, got))
    return (np.exp(wanted) * (wanted - got)).sum(axis=-1).mean()
