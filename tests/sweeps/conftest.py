import pytest

import calib
from tests.graphs import normal, small_resnet


@pytest.fixture(scope="session")
def job():
    """A model, a pool of 40 samples and labelled evaluation data."""
    model = calib.load_model(small_resnet())
    shape = model.inputs[0].shape[1:]
    labelled = calib.as_loader(normal(12, *shape, seed=2), labels=[0, 1, 2] * 4)
    return model, normal(40, *shape, seed=1), labelled
