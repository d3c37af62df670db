"""A seeded share of `python -m tests.operators`. CALIB_TEST_SEED chooses another."""

import os
import random

import numpy as np
import pytest

import calib
from tests.graphs import normal, parse, run, sqnr
from tests.operators.cases import catalogue
from tests.operators.draws import draw_names
from tests.operators.results import read_results
from tests.operators.suite import run_draws, run_suite
from tests.operators.trial import RIGHT

SEED = int(os.environ.get("CALIB_TEST_SEED", "0"))
# How many cases, and how many random networks, take a few seconds on each backend.
SHARES = {"onnxruntime": (60, 18), "openvino": (60, 18), "relay": (5, 2), "tvm": (12, 4)}
# Each of these has been silently wrong on some backend.
HARD_CASES = (
    "attention_local_window",
    "dft_rfft",
    "gather_negative_indices",
    "layer_normalization_default_axis",
    "lstm_with_peepholes",
    "maxpool_2d_ceil_output_size_reduce_by_one",
    "resize_downsample_scales_linear_antialias",
    "resize_upsample_sizes_nearest_not_larger",
)
# Likewise, each for another reason.
HARD_DRAWS = {
    "onnxruntime": ("padding-4", "pooling-4", "pooling-5", "resizing-11", "resizing-47"),
    "openvino": ("chain-173", "convolution-3", "convolution-38", "pooling-4", "pooling-127"),
}


@pytest.fixture(
    params=[
        pytest.param(name, marks=pytest.mark.slow if name == "relay" else ()) for name in SHARES
    ]
)
def name(request):
    calib.backend(request.param).require()
    return request.param


def faults(outcomes):
    return {case: outcome for case, outcome in outcomes if outcome.verdict != RIGHT}


def test_cases_that_were_right_still_are(name):
    entries, results = catalogue(), read_results()
    right = [case for case in entries if results.get(case, {}).get(name) == RIGHT]
    assert len(right) > len(entries) / 2
    # For Relay's older onnx, each of the newest cases would need a child process of its own.
    hard = [case for case in HARD_CASES if case in entries and name != "relay"]
    right = [case for case in right if name != "relay" or entries[case].opset <= 22]
    chosen = {*random.Random(SEED).sample(right, SHARES[name][0]), *hard}
    assert faults(run_suite(name, {case: entries[case] for case in sorted(chosen)})) == {}


def test_random_networks_are_right(name):
    chosen = random.Random(SEED).sample(draw_names(range(20)), SHARES[name][1])
    assert faults(run_draws(name, [*chosen, *HARD_DRAWS.get(name, ())])) == {}


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("size", [6, "S"])
@pytest.mark.parametrize("pad", [0, 1])
def test_the_corner_of_an_average_counts_no_overhang(backend, size, pad):
    model = parse(
        f"""(float[N, 4, {size}, {size}] x) => (float[N, 4, H, W] y) {{
            a = Conv(x, w)
            b = AveragePool<
                kernel_shape = [3, 3], strides = [2, 2], pads = {[pad] * 4},
                ceil_mode = 1, count_include_pad = 1
            >(a)
            y = Conv(b, w)
        }}""",
        w=(4, 4, 1, 1),
    )
    x = 1 + np.abs(normal(4, 4, 6, 6))
    with calib.quantize(model, calib.calibrate(model, x), backend).open(threads=1) as runner:
        assert sqnr(run(model, x)[0][..., -1, -1], runner([x])[0][..., -1, -1]) > 30
