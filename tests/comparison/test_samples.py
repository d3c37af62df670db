from array import array

import numpy as np
import pytest

from calib.comparison.samples import Samples
from calib.data import record
from calib.signature import TensorSpec
from calib.stats import TensorStatistics

SPECS = [TensorSpec("x", np.dtype("float32"), ("N", "T"))]


def samples_of(batches, batch_size=None, shapes=None):
    with record(batches, SPECS) as recording:
        return Samples(recording, SPECS, SPECS, batch_size, shapes or {})


def test_the_most_common_shape_is_timed_unless_another_is_given():
    batches = [np.ones((2, length), np.float32) for length in (3, 7, 5, 7)]
    assert samples_of(batches, 4).free_shapes == {"x": ((2, 3), (4, 7), (4, 7))}
    shapes = {"x": ((1, 1), (3, 5), (8, 9))}
    assert samples_of(batches, shapes=shapes).timed_shapes == {"x": [3, 5]}


def test_a_sequence_that_the_model_pools_is_not_split():
    pooled = [TensorSpec("y", np.dtype("float32"), (1, 4))]
    with record([np.ones((steps, 4), np.float32) for steps in (3, 7, 5)], SPECS) as recording:
        samples = Samples(recording, SPECS, pooled, None, {})
        assert [len(batch.inputs[0]) for batch in samples] == [3, 7, 5]
    assert samples.timed_shapes == {"x": [7, 4]}


@pytest.mark.parametrize(
    ("calibrated", "evaluated", "warnings"),
    [
        ((0, 255), (0, 1), 1),
        ((0, 1), (0, 255), 1),
        ((-2.1, 2.6), (0, 1), 1),
        ((0, 1), (0.1, 0.8), 0),
        ((-4, 4), (-2, 6), 0),
        ((0, 0), (0, 0), 0),
    ],
)
def test_unlike_data(calibrated, evaluated, warnings, recwarn):
    statistics = TensorStatistics(*(array("f", [end]) for end in calibrated))
    samples_of([np.float32([evaluated])]).warn_if_unlike({"x": statistics})
    assert sum("does not look like" in str(each.message) for each in recwarn) == warnings
