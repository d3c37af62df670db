"""What holds for any graph, shape and batching. CALIB_TEST_SEEDS=500 tries more of them."""

import os

import numpy as np
import pytest

import calib
from tests.backends.random_graphs import RandomGraph
from tests.graphs import normal, run, sqnr

SAMPLES = 9
SEEDS = [
    pytest.param(seed, marks=pytest.mark.slow if seed >= 3 else ())
    for seed in range(int(os.environ.get("CALIB_TEST_SEEDS", "40")))
]


def random_batches(graph, samples):
    cuts = graph.random.sample(range(1, len(samples)), graph.pick(1, 2, 4))
    return [[batch] for batch in np.split(samples, sorted(cuts))]


def worst_sqnr(wanted, got):
    """A tensor that is all but zero has no signal to measure against."""
    pairs = zip(wanted, got, strict=True)
    return min(np.inf if np.allclose(a, b, atol=1e-5) else sqnr(a, b) for a, b in pairs)


@pytest.mark.parametrize("seed", SEEDS)
def test_backends_stay_close_to_float_and_to_each_other(seed):
    graph = RandomGraph(seed)
    print(graph)
    source, samples = graph.model(), normal(SAMPLES, *graph.sample, seed=seed)
    model, scheme = calib.load_model(source), graph.pick("asymmetric", "symmetric")
    batches = random_batches(graph, samples)
    calibration = calib.calibrate(model, batches, calibrator="min-max", refine="none")
    x = samples[: graph.pick(1, 2, 5)]
    wanted, outputs = run(source, x), {}
    for backend in ("onnxruntime", "tvm"):
        quantized = calib.quantize(
            model, calibration, backend, scheme=scheme, shapes={"x": x.shape}
        )
        with quantized.open(threads=1) as runner:
            outputs[backend] = got = runner([x])
        assert [each.shape for each in got] == [each.shape for each in wanted], backend
        assert worst_sqnr(wanted, got) > 18, backend
    assert worst_sqnr(*outputs.values()) > 18
    # Rounding could hide a wrong kernel, so TVM must also match its own Q/DQ graph, read literally.
    assert worst_sqnr(run(quantized._program.graph, x), outputs["tvm"]) > 40


@pytest.mark.parametrize("seed", SEEDS[:12])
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
