from contextlib import nullcontext

import pytest

import calib
from calib.interface.lookup import BACKEND_NAMES
from tests.backends.tensorrt import double

_MARKS = {"relay": (pytest.mark.slow, pytest.mark.relay_case)}


@pytest.fixture(params=[pytest.param(name, marks=_MARKS.get(name, ())) for name in BACKEND_NAMES])
def backend(request):
    """Each backend in turn. TensorRT is the double; Relay is real, here or in its own Python."""
    with double.installed() if request.param == "tensorrt" else nullcontext():
        yield calib.backend(request.param)
