import itertools
import subprocess
import sys

import numpy as np
import pytest

from calib.data import BatchedDataLoader, DataLoader, as_loader, random_loader
from calib.errors import CalibWarning, DataError, OptionError
from tests.data.helpers import all_labels, joined, ramp, recorded, spec

X, Y = ramp(10, 2), np.arange(10)
ONE_INPUT = spec("x", "N", 2)


def test_an_array_holds_samples():
    loader = as_loader(X, labels=Y)
    assert isinstance(loader, BatchedDataLoader)
    assert (loader.batch_size, loader.num_batches, loader.last_batch_size) == (8, 2, 2)
    assert [len(x) for [x] in loader] == [8, 2]
    assert np.array_equal(joined(loader), X)
    assert all_labels(loader) == list(range(10))


def test_a_list_holds_batches_and_can_be_regrouped():
    loader = as_loader([X[:3], X[3:]])
    assert not isinstance(loader, BatchedDataLoader)
    assert loader.num_batches == 2
    assert [len(x) for [x] in loader] == [3, 7]
    assert [len(x) for [x] in as_loader(loader, batch_size=4)] == [4, 4, 2]


def test_limit_counts_samples_and_draws_no_more():
    drawn = itertools.count()
    loader = as_loader((X[:4] for _ in drawn), limit=8)
    assert loader.num_batches is None
    assert len(joined(loader)) == 8
    assert next(drawn) == 2
    assert all_labels(as_loader(X, labels=Y, limit=9)) == list(range(9))


def test_transform_runs_before_fields_are_picked():
    loader = as_loader(X, transform=lambda x: {"id": x, "x": -x}, inputs="x", labels=Y)
    assert [(len(inputs), inputs[0][0, 1]) for inputs in loader] == [(1, -1), (1, -17)]


def test_a_dict_is_bound_by_name_and_unused_keys_are_reported():
    data = {"mask": X + 1, "text": ["a"] * 10, "ids": X, "labels": Y}
    with pytest.warns(CalibWarning, match=r"\['text'\]") as caught:
        batch, _ = recorded(data, spec("ids", "N", 2), spec("mask", "N", 2))
    assert len(caught) == 1
    assert [x[0, 0] for x in batch.inputs] == [0, 1]
    assert batch.labels.tolist() == list(range(8))


@pytest.mark.parametrize("inputs", [["b", "other"], ["other", "b"], {"b": "b", "a": "other"}])
def test_picked_fields_are_bound_by_name_where_they_have_one(inputs):
    loader = as_loader({"b": X + 1, "other": X, "spare": X[:3]}, inputs=inputs)
    batch, _ = recorded(loader, spec("a", "N", 2), spec("b", "N", 2))
    assert [x[0, 0] for x in batch.inputs] == [0, 1]


@pytest.mark.parametrize("batch", [(X, Y), ([X], Y), ({"x": X}, Y), {"x": X, "label": Y}])
def test_spellings_of_a_labelled_batch(batch):
    [bound] = recorded([batch], ONE_INPUT)
    assert np.array_equal(bound.inputs, [X])
    assert bound.labels.tolist() == all_labels(as_loader([batch])) == list(range(10))


def test_a_batch_that_is_a_list_holds_inputs_only():
    assert [len(inputs) for inputs in as_loader([[X, Y]])] == [2]
    with pytest.raises(DataError, match=r"labels=1.*inputs=\[0\]"):
        recorded([[X, Y]], ONE_INPUT)
    assert recorded(as_loader([[X, Y]], labels=-1), ONE_INPUT)[0].labels.tolist() == Y.tolist()
    assert recorded(as_loader([[X, Y]], inputs=[0]), ONE_INPUT)[0].labels is None


def test_a_subclass_needs_only_iter():
    class Plain(DataLoader):
        def __iter__(self):
            yield [X]

    class Labelled(Plain):
        def labelled(self):
            yield [X], Y

    loader = Plain()
    assert as_loader(loader) is loader
    assert recorded(loader, ONE_INPUT)[0].labels is None
    assert recorded(Labelled(), ONE_INPUT, limit=3)[0].labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ((X, Y), {}, r"as_loader\(x, labels=y\)"),
        (X, {"labels": Y[:9]}, "9 labels for 10 samples"),
        ([X], {"labels": Y[:9]}, "9 labels for at least 10"),
        ([X[:9]], {"labels": Y}, "10 labels for 9"),
        ([(X, Y[:9])], {}, r"10 sample.*9 label"),
        ({"a": X, "b": X[:9]}, {}, "different numbers of samples"),
        ({"a": X}, {"labels": "y"}, "no field 'y'"),
        (X, {}, "no labels"),
        (X[:0], {}, "empty"),
        (lambda: [X], {}, "Call it"),
    ],
)
def test_bad_data_is_explained(data, options, cause):
    with pytest.raises(DataError, match=cause):
        all_labels(as_loader(data, **options))


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"limit": -1}, {"limit": 2.5}])
def test_bad_counts_are_refused(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        as_loader(X, **options)


def test_random_data_depends_on_the_seed_alone():
    inputs = {"x": (1, 3), "ids": ((1, 5), "int64")}
    loader = random_loader(inputs, samples=10, batch_size=4, seed=1)
    assert [(x.shape, x.dtype) for x in list(loader)[-1]] == [((2, 3), "f4"), ((2, 5), "i8")]
    assert set(joined(loader, 1).flat) == {0, 1}
    assert np.array_equal(joined(loader), joined(random_loader(inputs, samples=10, seed=1)))
    assert not np.array_equal(joined(loader), joined(random_loader(inputs, samples=10, seed=2)))


def test_random_data_follows_specs():
    specs = [spec("x", "N", 3), spec("size", 2, dtype="int64"), spec("scale")]
    [batch] = recorded(random_loader(specs, samples=5), *specs)
    assert [x.shape for x in batch.inputs] == [(5, 3), (2,), ()]
    with pytest.raises(OptionError, match=r"'ids'.*size for every axis"):
        random_loader([spec("ids", "N", "length")])


def test_no_framework_is_imported():
    script = (
        "import sys, calib.data; list(calib.data.as_loader({'x': [1]}));"
        "assert not {'torch', 'PIL', 'tensorflow', 'datasets', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
