"""The search on made-up noise that adds up exactly, so that the best mix is known."""

import math
from dataclasses import replace

import pytest

import calib
from calib.plan import search
from calib.plan.noise import predicted_noise
from tests.graphs import normal, parse

CHAIN = parse(
    """(float[N, 4] x) => (float[N, 4] y) {
        [a] p = MatMul(x, w)  [b] q = MatMul(p, w)  [c] r = MatMul(q, w)  [d] y = MatMul(r, w)
    }""",
    w=(4, 4),
)
CALIBRATION = calib.calibrate(CHAIN, normal(4, 4), refine="none")
WORK = {"a": 0.02, "b": 0.03, "c": 0.5, "d": 0.45}


def found(backend, noise, allowed, measures):
    plan = replace(CALIBRATION.plan(CHAIN, backend), work=WORK, sizes={})

    def trial(candidate):
        assert "w8a8" in candidate.formats.values() or backend == "tvm"
        use = predicted_noise(candidate, noise) / allowed
        return use if measures else 0 if use <= 1 else math.inf

    moves = search.ranked_moves(plan, noise, "why")
    formats = search.fastest_passing(plan, noise, moves, trial, 1, 12).formats
    return {name: format for name, format in formats.items() if format != "w8a8"}


@pytest.mark.parametrize("measures", [False, True])
@pytest.mark.parametrize(
    ("allowed", "moved"), [(17, "a"), (13, "ab"), (10, "c"), (2, "abc"), (0.5, "abcd")]
)
def test_cheap_layers_come_first_and_go_back_if_not_needed(allowed, moved, measures):
    noise = {name: {"w8a8": each} for name, each in zip("abcd", (4, 4, 11, 1), strict=True)}
    assert found("relay", noise, allowed, measures) == dict.fromkeys(moved, "float")


def test_a_layer_gets_the_fastest_format_that_cures_it():
    noise = {name: {"w8a8": 0.1, "w8a8-dynamic": 0.1, "w8a16": 0.1, "w8": 0.1} for name in "abcd"}
    noise["c"] |= {"w8a8": 50}
    noise["d"] |= {"w8a8": 50, "w8a8-dynamic": 49}
    assert found("tvm", noise, 1, True) == {"c": "w8a8-dynamic", "d": "w8a16"}
