"""The real DALI, with pipelines that need no GPU."""

import numpy as np
import pytest

from calib.errors import CalibWarning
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

    def make(shards=1, **options):
        return DALIClassificationIterator(
            [pipeline(shard, shards) for shard in range(shards)],
            reader_name="reader",
            last_batch_policy=LastBatchPolicy.PARTIAL,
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


def test_an_epoch_that_was_begun_is_reported(make_iterator):
    iterator = make_iterator()
    recorded(iterator, spec("x", "N", 2), limit=4)
    with pytest.warns(CalibWarning, match="gave 3 of its 5 batches"):
        recorded(iterator, spec("x", "N", 2))
