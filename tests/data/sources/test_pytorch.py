import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision.datasets import FakeData

from calib.data import as_loader
from calib.errors import DataError
from tests.data.helpers import all_labels, joined, ramp, recorded, spec

X = torch.from_numpy(ramp(10, 2))
PAIRS = data.TensorDataset(X, torch.arange(10))


@pytest.mark.parametrize("source", [PAIRS, data.DataLoader(PAIRS, batch_size=8)])
def test_pairs_are_inputs_and_labels(source):
    loader = as_loader(source)
    assert (loader.batch_size, loader.num_batches, loader.last_batch_size) == (8, 2, 2)
    assert [[type(x) for x in inputs] for inputs in loader] == [[np.ndarray]] * 2
    assert np.array_equal(joined(loader), X)
    assert all_labels(loader) == list(range(10))


def test_the_model_decides_whether_the_last_item_is_an_input():
    loader = as_loader(data.DataLoader(PAIRS, batch_size=10))
    [batch] = recorded(loader, spec("x", "N", 2), spec("step", "N", dtype="int64"))
    assert batch.labels is None
    assert batch.inputs[1].tolist() == list(range(10))


def test_shuffled_samples_keep_their_labels():
    shuffled = data.DataLoader(PAIRS, batch_size=4, shuffle=True, drop_last=True)
    assert as_loader(shuffled).num_samples == 8
    for source in (shuffled, list(shuffled)):
        batches = recorded(source, spec("x", "N", 2))
        assert [np.array_equal(b.inputs[0][:, 0], 2 * b.labels) for b in batches] == [True, True]
    with pytest.raises(DataError, match="shuffles"):
        as_loader(shuffled, labels=np.arange(8))


def test_an_iterable_dataset_of_dicts():
    class Samples(data.IterableDataset):
        def __iter__(self):
            return ({"x": x.bfloat16().requires_grad_(), "label": i} for i, x in enumerate(X))

    for source in (Samples(), data.DataLoader(Samples(), batch_size=3)):
        loader = as_loader(source)
        assert loader.num_batches is None
        assert np.array_equal(joined(loader), X)
        assert all_labels(loader) == list(range(10))


def test_a_torchvision_dataset_of_pil_images():
    [[images]] = as_loader(FakeData(size=2, image_size=(3, 4, 5)))
    assert (images.shape, images.dtype) == ((2, 4, 5, 3), np.uint8)


def test_ragged_samples_need_batches_of_one():
    ragged = data.Subset([torch.ones(n) for n in (3, 7)], range(2))
    with pytest.raises(DataError, match="batch_size=1"):
        list(as_loader(ragged))
    assert [x.shape for [x] in as_loader(ragged, batch_size=1)] == [(1, 3), (1, 7)]


def test_a_vendors_subclass_that_skips_torchs_constructor():
    class HabanaDataLoader(data.DataLoader):
        def __init__(self):
            self.dataset, self.batch_size, self.shuffle = PAIRS, 5, True

        def __iter__(self):
            return iter([PAIRS[:5], PAIRS[5:]])

    loader = as_loader(HabanaDataLoader())
    assert np.array_equal(joined(loader), X)
    assert (loader.batch_size, all_labels(loader)) == (5, list(range(10)))
    with pytest.raises(DataError, match="shuffles"):
        as_loader(HabanaDataLoader(), labels=np.arange(10))


def test_a_shuffling_batch_sampler_refuses_separate_labels():
    sampler = data.BatchSampler(data.RandomSampler(PAIRS), 5, drop_last=False)
    with pytest.raises(DataError, match="shuffles"):
        as_loader(data.DataLoader(PAIRS, batch_sampler=sampler), labels=np.arange(10))
