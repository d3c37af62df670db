import sys

import pytest

import calib
from tests.backends.tensorrt import double
from tests.graphs import normal, small_resnet


@pytest.fixture(params=double.VERSIONS)
def any_version(request):
    with double.installed(request.param) as seen:
        yield seen


@pytest.fixture(params=double.VERSIONS[:2])
def with_calibrators(request):
    with double.installed(request.param) as seen:
        yield seen


@pytest.fixture
def version_10():
    with double.installed() as seen:
        yield seen


@pytest.fixture
def no_tensorrt(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)


@pytest.fixture
def rtx(monkeypatch):
    """The real TensorRT-RTX, even where TensorRT is installed too."""
    import tensorrt_rtx

    monkeypatch.setitem(sys.modules, "tensorrt", None)
    return tensorrt_rtx


@pytest.fixture(scope="session")
def resnet():
    """A model, ten samples and their calibration, in batches of four."""
    model, x = calib.load_model(small_resnet()), normal(10, 3, 12, 12)
    loader = calib.as_loader(x, batch_size=4)
    return model, x, calib.calibrate(model, loader, calibrator="min-max", refine="none")
