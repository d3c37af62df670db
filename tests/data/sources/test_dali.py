"""The real DALI, with pipelines that need no GPU."""

import numpy as np
import pytest

from calib.errors import DataError
from tests.data.helpers import ramp, recorded, spec

pytestmark = pytest.mark.slow
X = ramp(10, 2)


@pytest.fixture
def make_iterator(tmp_path):
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIClassificationIterator, LastBatchPolicy

    files = [str(tmp_path / f"{index}.npy") for index in range(len(X))]
    for file, row in zip(files, X, strict=True):
        np.save(file, row)

    @pipeline_def(batch_size=2, num_threads=1, device_id=None)
    def pipeline(shard, shards):
        part = {"files": files, "shard_id": shard, "num_shards": shards, "pad_last_batch": True}
        _, labels = fn.readers.file(labels=list(range(len(X))), **part)
        return fn.readers.numpy(name="reader", **part), labels

    def make(shards=1, policy="PARTIAL", **options):
        return DALIClassificationIterator(
            [pipeline(shard, shards) for shard in range(shards)],
            reader_name="reader",
            last_batch_policy=LastBatchPolicy[policy],
            **options,
        )

    return make


@pytest.mark.parametrize("auto_reset", [False, True])
@pytest.mark.parametrize("shards", [1, 2])
def test_every_sample_once_in_every_epoch(make_iterator, shards, auto_reset, caplog):
    iterator = make_iterator(shards, auto_reset=auto_reset)
    for _ in range(2):
        batches = recorded(iterator, spec("images", "N", 2))
        labels = np.concatenate([batch.labels for batch in batches]).ravel()
        assert sorted(labels) == list(range(len(X)))
        assert np.array_equal(np.concatenate([batch.inputs[0] for batch in batches]), X[labels])
    assert "resetting" not in caplog.text


@pytest.mark.parametrize("auto_reset", [False, True])
@pytest.mark.parametrize("limit", [4, 10])
def test_a_limit_takes_nothing_from_the_next_pass(make_iterator, limit, auto_reset):
    iterator = make_iterator(auto_reset=auto_reset)
    recorded(iterator, spec("x", "N", 2), limit=limit)
    batches = recorded(iterator, spec("x", "N", 2))
    assert np.array_equal(np.concatenate([batch.inputs[0] for batch in batches]), X)


def test_an_epoch_that_the_user_began_is_refused(make_iterator):
    next(iterator := make_iterator())
    with pytest.raises(DataError, match="gave 4 of its 5 batches"):
        recorded(iterator, spec("x", "N", 2))
    assert len(recorded(iterator, spec("x", "N", 2))) == 5


def test_repeats_that_fill_the_last_batch_are_refused(make_iterator):
    assert len(recorded(make_iterator(policy="FILL"), spec("x", "N", 2))) == 5
    with pytest.raises(DataError, match=r"repeats.*PARTIAL"):
        recorded(make_iterator(shards=2, policy="FILL"), spec("x", "N", 2))
