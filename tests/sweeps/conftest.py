import pytest

import calib
from tests.graphs import normal, run, small_resnet


@pytest.fixture(scope="session")
def job():
    """A model, a pool of 40 samples and labelled evaluation data."""
    model = calib.load_model(small_resnet())
    shape = model.inputs[0].shape[1:]
    samples = normal(12, *shape, seed=2)
    [scores] = run(small_resnet(), samples)
    labelled = calib.as_loader(samples, labels=scores.argmax(1))
    return model, normal(40, *shape, seed=1), labelled
