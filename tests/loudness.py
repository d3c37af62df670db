"""A model that one fixed scale ruins, and its data."""

import numpy as np

import calib
from tests.graphs import normal, parse

# The culprit reads samples of very unequal loudness, which no gain for a channel can even out.
PROTO = parse(
    """(float[N, 32] x, float[N, 1] loudness) => (float[N, 16] y) {
        [stem] a = MatMul(x, w1)
        b = Tanh(a)
        c = Mul(b, loudness)
        [culprit] d = MatMul(c, w2)
        e = Div(d, loudness)
        [head] y = MatMul(e, w3)
    }""",
    w1=(32, 32),
    w2=(32, 32),
    w3=(32, 16),
)
MODEL = calib.load_model(PROTO)


def samples(count, seed, spread=3.0):
    """Samples that differ a thousandfold in loudness, which the model divides out again."""
    loudness = 10 ** np.random.default_rng(seed).uniform(-spread, 0, (count, 1))
    return [normal(count, 32, seed=seed), loudness.astype(np.float32)]


def batches(count=128, **options):
    return [samples(8, seed, **options) for seed in range(count // 8)]
