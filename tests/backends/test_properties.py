"""What holds for any graph and batching. CALIB_TEST_SEEDS=500 tries more of them.

tests/operators holds the backends to the same graphs.
"""

import os

import numpy as np
import pytest

import calib
from tests.backends.random_graphs import RandomGraph
from tests.graphs import normal

SAMPLES = 9
SEEDS = [
    pytest.param(seed, marks=pytest.mark.slow if seed >= 3 else ())
    for seed in range(int(os.environ.get("CALIB_TEST_SEEDS", "12")))
]


def random_batches(graph, samples):
    cuts = graph.random.sample(range(1, len(samples)), graph.pick(1, 2, 4))
    return [[batch] for batch in np.split(samples, sorted(cuts))]


@pytest.mark.parametrize("seed", SEEDS)
def test_ranges_do_not_depend_on_the_batching(seed):
    graph = RandomGraph(seed)
    model, samples = calib.load_model(graph.model()), normal(SAMPLES, *graph.sample, seed=seed)
    whole, split = (
        calib.calibrate(model, batches, calibrator="min-max", refine="none").ranges
        for batches in ([[samples]], random_batches(graph, samples[::-1]))
    )
    assert whole.keys() == split.keys()
    for name, ends in whole.items():
        assert split[name] == pytest.approx(ends, rel=1e-4, abs=1e-5), name
