import numpy as np
import pytest

import calib
from calib.data import as_loader
from calib.errors import DataError
from tests.data.helpers import all_labels, joined, ramp, recorded, spec
from tests.graphs import normal, small_resnet

pytestmark = pytest.mark.slow
X, Y = ramp(10, 2), np.arange(10)


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture
def slices(tf):
    return tf.data.Dataset.from_tensor_slices


def generated(tf, elements, *shapes):
    signature = tuple(tf.TensorSpec(shape) for shape in shapes)
    return tf.data.Dataset.from_generator(lambda: iter(elements), output_signature=signature)


@pytest.mark.parametrize(
    ("pipeline", "sizes"),
    [
        (lambda d: d, [8, 2]),
        (lambda d: d.batch(4).map(lambda x, y: (x, y)).prefetch(1), [4, 4, 2]),
        (lambda d: d.batch(5, drop_remainder=True), [5, 5]),
        (lambda d: d.padded_batch(4), [4, 4, 2]),
        (lambda d: d.batch(4).unbatch(), [8, 2]),
        (lambda d: d.batch(4).as_numpy_iterator(), [4, 4, 2]),
        (lambda d: d.map(lambda x, y: (x[None], y[None])), [1] * 10),
        (lambda d: d.map(lambda x, y: {"label": y, "x": x}), [8, 2]),
        (lambda d: d.map(lambda x, y: ({"x": x}, y)), [8, 2]),
        (lambda d: d.map(lambda x, y: ((x,), y)).batch(6), [6, 4]),
    ],
)
def test_samples_and_batches_are_told_apart(slices, pipeline, sizes):
    batches = recorded(pipeline(slices((X, Y))), spec("x", "N", 2))
    assert [batch.samples for batch in batches] == sizes
    assert np.array_equal(np.concatenate([batch.inputs[0] for batch in batches]), X)
    assert np.array_equal(np.concatenate([batch.labels for batch in batches]), Y)


def test_what_a_loader_knows_without_a_model(slices):
    samples, batches = as_loader(slices((X, Y)), batch_size=4), as_loader(slices((X, Y)).batch(4))
    for loader in (samples, batches):
        assert (loader.batch_size, loader.num_batches) == (4, 3)
        assert np.array_equal(joined(loader), X)
        assert all_labels(loader) == Y.tolist()


def test_the_model_settles_what_the_stages_do_not_show(tf):
    fixed = generated(tf, [(X[:5],), (X[5:],)], (5, 2))
    assert [batch.inputs[0].shape for batch in recorded(fixed, spec("x", "N", 2))] == [(5, 2)] * 2
    [batch] = recorded(as_loader(fixed, labels=[7, 9]), spec("x", "N", 5, 2))
    assert (batch.inputs[0].shape, batch.labels.tolist()) == ((2, 5, 2), [7, 9])

    sequences = as_loader(generated(tf, [(X[:3],), (X[3:],)], (None, 2)), batch_size=1)
    batches = recorded(sequences, spec("x", "N", "T", 2))
    assert [batch.inputs[0].shape for batch in batches] == [(1, 3, 2), (1, 7, 2)]


def test_an_endless_shuffle_keeps_its_labels_and_stops_at_the_limit(slices):
    batches = recorded(slices((X, Y)).shuffle(10).repeat().batch(4), spec("x", "N", 2), limit=14)
    assert [batch.samples for batch in batches] == [4, 4, 4, 2]
    assert all(np.array_equal(batch.inputs[0][:, 0], 2 * batch.labels) for batch in batches)
    with pytest.raises(DataError, match="shuffles"):
        as_loader(slices(X).shuffle(10).batch(2), labels=Y)


def test_ragged_and_sparse_tensors_are_explained(tf, slices):
    ragged = slices(tf.ragged.constant([[1], [2, 3]])).batch(2)
    sparse = slices(tf.sparse.from_dense(X)).batch(2)
    for dataset in (ragged, sparse):
        with pytest.raises(DataError, match="dense, padded"):
            recorded(dataset, spec("x", "N", "T"))


def test_tensors_hold_samples(tf):
    data = {"x": tf.cast(X, tf.bfloat16), "gain": tf.constant(2.0)}
    first, last = recorded(data, spec("x", "N", 2), spec("gain"))
    assert np.array_equal(np.concatenate([first.inputs[0], last.inputs[0]]), X)
    assert last.inputs[1] == 2


def test_ranges_are_those_of_the_same_arrays(slices):
    model, images = small_resnet(), normal(10, 12, 12, 3)
    data = as_loader(slices(images).batch(8), transform=lambda x: np.moveaxis(x, 3, 1))
    wanted = calib.calibrate(model, np.moveaxis(images, 3, 1), refine="none")
    assert calib.calibrate(model, data, refine="none").ranges == wanted.ranges
