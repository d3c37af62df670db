"""Refinement is stored in the calibration, so every backend and route gains from it."""

import pytest

import calib
from tests.backends.tensorrt import double
from tests.graphs import normal
from tests.refine.models import int8_sqnr, uneven_resnet, uneven_transformer


@pytest.fixture(
    scope="module",
    params=[(uneven_resnet, (3, 8, 8)), (uneven_transformer, (6, 32))],
    ids=["resnet", "transformer"],
)
def gain(request):
    """The decibels that "best" adds on a backend, on data that calibration did not see."""
    make, shape = request.param
    model, x, unseen = make(), normal(32, *shape), normal(8, *shape, seed=1)
    plain, best = (calib.calibrate(model, x, refine=refine) for refine in ("none", "best"))

    def gain(backend):
        return int8_sqnr(model, best, unseen, backend) - int8_sqnr(model, plain, unseen, backend)

    return gain


def test_every_backend_gains(backend, gain):
    assert gain(backend) > 3


def test_tensorrts_cache_route_gains(gain):
    with double.installed():
        assert gain(calib.backend("tensorrt", route="calibrator")) > 3


@pytest.mark.slow
@pytest.mark.relay_case
def test_relays_quantize_route_gains(gain):
    assert gain(calib.backend("relay", route="quantize")) > 3
