"""Awkward data, as `calibrate` meets it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import calib
from calib.calibrators import CALIBRATORS
from tests.graphs import normal, parse

MODEL = parse("(float[N, T, 8] x) => (float[N, T, 4] y) { y = MatMul(x, w) }", w=(8, 4))
METHODS = [name for name in CALIBRATORS if name != "global"]

PEAK_MEMORY = """
from pathlib import Path
import calib
from tests.graphs import normal, parse

# Each sample is 64 KiB, and makes 16 MiB of activations.
model = parse("(float[1, 16384, 1] x) => (float[1, 16384, 256] y) { y = MatMul(x, w) }", w=(1, 256))
for samples in (8, 512):
    calib.calibrate(model, (normal(1, 16384, 1, seed=seed) for seed in range(samples)))
    # Unlike ru_maxrss, this peak is not inherited from the parent process.
    print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
def test_peak_memory_is_the_same_for_8_samples_and_for_512():
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY], cwd=root)
    few, many = map(int, output.split())
    assert many < 1.25 * few


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_a_one_shot_generator_of_three_lengths(method):
    batches = [normal(2, length, 8) for length in (3, 7, 5)]
    once = calib.calibrate(MODEL, iter(batches), calibrator=method)
    assert once.samples == 6
    assert once.ranges == calib.calibrate(MODEL, batches, calibrator=method).ranges
    low, high = once.ranges["x"]
    assert -5 < low < -1 < 1 < high < 5


def test_an_outlier_counts_the_same_first_or_last_in_batches_of_any_size():
    x = normal(64, 3, 8)
    x[0] *= 100
    calibrations = [
        calib.calibrate(MODEL, calib.as_loader(order, batch_size=size), refine="none")
        for order in (x, x[::-1])
        for size in (1, 8, 64)
    ]
    for method in (name for name in METHODS if "average" not in name):
        first, *others = (each.with_calibrator(method).ranges for each in calibrations)
        for ranges in others:
            for name, wanted in first.items():
                np.testing.assert_allclose(ranges[name], wanted, rtol=1e-5, err_msg=method)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError("the share went away")])
def test_a_stop_on_batch_3_surfaces_and_frees_the_spool(error, monkeypatch):
    def batches():
        yield from (normal(2, 3, 8), normal(2, 5, 8))
        raise error

    def watched(*args, opener=tempfile.TemporaryFile, **options):
        spools.append(opener(*args, **options))
        return spools[-1]

    spools = []
    monkeypatch.setattr(tempfile, "TemporaryFile", watched)
    with pytest.raises(type(error)) as caught:
        calib.calibrate(MODEL, batches())
    assert caught.value is error
    assert [spool.closed for spool in spools] == [True]
