"""Doubles of MXNet, which needs an old NumPy, and of a DALI too old to reset when iterated."""

from types import SimpleNamespace

import numpy as np
import pytest

from calib.data import as_loader
from calib.errors import DataError
from tests.data.helpers import all_labels, joined, ramp, recorded, spec

X, Y = ramp(12, 2), np.arange(12)


class DALIGenericIterator:
    """Two pipelines that refill their buffers. It resets only at the end of an epoch."""

    size = 12

    def __init__(self):
        self.step = self.ignored_resets = 0
        self.buffers = [{"data": X[:2].copy(), "label": Y[:2, None].copy()} for _ in range(2)]

    def __len__(self):
        return 3

    def __iter__(self):
        return self

    def __next__(self):
        if self.step == len(self):
            raise StopIteration
        for pipeline, buffer in enumerate(self.buffers):
            start = 4 * self.step + 2 * pipeline
            buffer["data"][:], buffer["label"][:, 0] = X[start : start + 2], Y[start : start + 2]
        self.step += 1
        return self.buffers

    def reset(self):
        if self.step < len(self):
            self.ignored_resets += 1
        else:
            self.step = 0


class NDArray:
    def __init__(self, array):
        self.shape, self.asnumpy = array.shape, array.copy


class NDArrayIter:
    """Batches of five, the last filled up from the start."""

    def __init__(self, data, label):
        self.data, self.label, self.start = data, label, 0
        self.provide_data = [(name, (5, 2)) for name in data]
        self.provide_label = [(name, (5,)) for name in label]

    def __iter__(self):
        return self

    def __next__(self):
        if self.start >= 12:
            raise StopIteration
        rows, self.start = np.arange(self.start, self.start + 5) % 12, self.start + 5
        return SimpleNamespace(
            data=[NDArray(x[rows]) for x in self.data.values()],
            label=[NDArray(y[rows]) for y in self.label.values()],
            pad=max(self.start - 12, 0),
        )

    def reset(self):
        self.start = 0


def test_dali_gives_every_pipelines_batch_in_every_epoch():
    iterator = DALIGenericIterator()
    for _ in range(2):
        batches = recorded(iterator, spec("images", "N", 2))
        assert np.array_equal(np.concatenate([batch.inputs[0] for batch in batches]), X)
        assert np.array_equal(np.concatenate([batch.labels for batch in batches]), Y[:, None])
    assert iterator.ignored_resets == 0


def test_only_dalis_stock_keys_go_to_an_input_of_another_name():
    with pytest.raises(DataError, match=r"'x'.* is missing"):
        recorded([{"image": X, "label": Y}], spec("x", "N", 2))


def test_mxnet_is_reset_and_its_padding_dropped():
    iterator = NDArrayIter({"data": X}, {"softmax_label": Y})
    next(iterator)
    loader = as_loader(iterator)
    assert np.array_equal(joined(loader), X)
    assert all_labels(loader) == Y.tolist()
    iterator.reset()
    assert all_labels(as_loader(list(iterator))) == Y.tolist()


@pytest.mark.parametrize(("names", "first"), [(("a", "b"), -X), (("_0_data", "_1_data"), X)])
def test_mxnet_inputs_are_bound_by_name_unless_it_made_them_up(names, first):
    iterator = NDArrayIter(dict(zip(names, (X, -X), strict=True)), {})
    batch = recorded(iterator, spec("b", "N", 2), spec("a", "N", 2))[0]
    assert np.array_equal(batch.inputs[0], first[:5])
    assert batch.labels is None


def test_one_of_several_mxnet_labels_is_picked():
    iterator = NDArrayIter({"data": X}, {"coarse": Y // 4, "fine": Y})
    assert all_labels(as_loader(iterator, inputs="data", labels="fine")) == Y.tolist()
