"""The default plan of a model that `w8a8` ruins, in each backend's saved file."""

import pytest

import calib
from tests.backends.checks import saved_run
from tests.graphs import run, sqnr
from tests.loudness import MODEL, PROTO, batches, samples

FRESH = samples(8, seed=99)
[WANTED] = run(PROTO, *FRESH)


def test_the_mix_reaches_the_floor_and_keeps_most_work_in_int8(backend):
    quantized = calib.quantize(MODEL, calib.calibrate(MODEL, batches(64)), backend)
    assert quantized.plan.shares["w8a8"] == pytest.approx(0.6)
    assert sqnr(WANTED, saved_run(quantized, backend, *FRESH)[0]) > 25


def test_a_plan_that_is_all_float_is_built_too(backend):
    calibration = calib.calibrate(MODEL, batches(8), formats="float")
    quantized = calib.quantize(MODEL, calibration, backend)
    assert sqnr(WANTED, saved_run(quantized, backend, *FRESH)[0]) > 80
