import itertools
import tracemalloc

import numpy as np
import pytest

from calib.data import as_loader, record, spool
from calib.errors import DataError
from tests.data.helpers import ramp, recorded, spec

X = spec("x", "N", 2)


def endless(seed=0):
    generator = np.random.default_rng(seed)
    while True:
        yield generator.random((4, 2)), generator.integers(100, size=4)


def test_every_pass_sees_the_same_samples_and_labels():
    expected = list(itertools.islice(endless(), 3))
    with record(endless(), [X], limit=10) as recording:
        assert (recording.num_batches, recording.num_samples) == (3, 10)
        assert recording.labelled
        assert not recording.batched
        for first, second, (x, y) in zip(recording, recording, expected, strict=True):
            for batch in (first, second):
                assert np.array_equal(batch.inputs[0], x[: batch.samples].astype(np.float32))
                assert np.array_equal(batch.labels, y[: batch.samples])


def test_an_augmenting_transform_runs_once():
    calls = itertools.count()
    with record(as_loader(ramp(3, 2), transform=lambda x: x + next(calls)), [X]) as recording:
        assert [batch.inputs[0][0, 0] for _ in range(2) for batch in recording] == [0, 0]


def test_arrays_are_not_copied():
    x = ramp(10, 2)
    assert all(np.shares_memory(batch.inputs[0], x) for batch in recorded(x, X))


def test_shapes_are_those_the_model_is_fed():
    with record([ramp(1, n) for n in (3, 7, 5, 5)], [spec("x", 1, "length")]) as recording:
        assert recording.shapes == {"x": ((1, 3), (1, 5), (1, 7))}
    with record(ramp(10, 2), [spec("x", 4, 2)]) as recording:
        assert recording.batched
        assert recording.shapes == {"x": ((4, 2),) * 3}
        assert [batch.samples for batch in recording] == [8, 2]


def test_memory_is_flat():
    tracemalloc.start()
    try:
        with record((np.ones((2**15, 2), "f") for _ in range(100)), [X]) as recording:
            assert sum(batch.inputs[0].nbytes for batch in recording) == 25 * 2**20
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()


def test_empty_and_spent_data_are_told_apart():
    with pytest.raises(DataError, match="no batches, or no samples"):
        record([], [X])
    once = iter([ramp(1, 2)])
    assert len(recorded(once, X)) == 1
    with pytest.raises(DataError, match="used up"):
        record(once, [X])


def test_endless_data_stops_at_the_cap_in_bytes(monkeypatch):
    monkeypatch.setenv("CALIB_SPOOL_GB", "0.00001")
    with pytest.raises(DataError, match=r"endless.*`limit`"):
        record(endless(), [X])


def test_tiny_endless_batches_stop_at_the_cap_in_batches(monkeypatch):
    monkeypatch.setattr(spool, "UNBOUNDED_MAX_BATCHES", 5)
    with pytest.raises(DataError, match="after 5 batches"):
        record(endless(), [X])
    assert len(recorded(endless(), X, limit=40)) == 10


@pytest.mark.parametrize("error", [RuntimeError, OSError, KeyboardInterrupt])
def test_a_loaders_error_surfaces_and_leaves_no_file(error, tmp_path, monkeypatch):
    def failing():
        yield from itertools.islice(endless(), 2)
        raise error("batch 3")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(error, match="batch 3"):
        record(failing(), [X])
    assert not list(tmp_path.iterdir())


def test_nan_is_located_but_infinity_is_data():
    x = ramp(10, 2)
    x[0, 0] = -np.inf
    x[9, 1] = np.nan
    with pytest.raises(DataError, match=r"'x' holds NaN in batch 2, at \[1, 1\]"):
        record(x, [X])


def test_inconsistent_batches_are_refused():
    with pytest.raises(DataError, match="'mask' has 1 rows in a batch of 3"):
        record([[ramp(3, 2), ramp(1, 2)]], [X, spec("mask", "N", 2)])
    with pytest.raises(DataError, match="batch 1 and batch 2 has labels"):
        record([(ramp(1, 2), [0]), ramp(1, 2)], [X])
    with pytest.raises(DataError, match=r"batch 2.*\[1, 3\].*\[4, 2\]"):
        record([ramp(1, 2), ramp(1, 3)], [spec("x", 4, 2)])
