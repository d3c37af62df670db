"""Labels that make no rectangular array."""

import numpy as np
import pytest

from calib.data import as_loader
from calib.data.boxes import labelled_objects
from calib.errors import DataError
from tests.data.helpers import ramp, recorded, spec

IMAGES = ramp(5, 3, 4, 4)
TARGETS = [{"boxes": ramp(i, 4), "labels": np.arange(i), "name": f"{i}.jpg"} for i in range(5)]


def labels_of(data):
    return [label for batch in recorded(data, spec("x", "N", 3, 4, 4)) for label in batch.labels]


def assert_are_the_targets(labels):
    assert [label["name"] for label in labels] == [target["name"] for target in TARGETS]
    for label, target in zip(labels, TARGETS, strict=True):
        assert np.array_equal(label["boxes"], target["boxes"])


def test_targets_pass_through_regrouping_and_the_spool():
    batches = ((IMAGES[i : i + 2], TARGETS[i : i + 2]) for i in range(0, 5, 2))
    assert_are_the_targets(labels_of(as_loader(batches, batch_size=3)))


def test_texts_and_masks_of_any_size_stay_with_their_samples():
    texts = ["a", "", "long\nand é", "b", "c"]
    assert labels_of(as_loader(iter([IMAGES]), labels=texts, batch_size=2)) == texts
    masks = [np.full((i + 2, 3), i) for i in range(5)]
    got = labels_of(as_loader(iter([IMAGES]), labels=masks, batch_size=2))
    assert [mask.tolist() for mask in got] == [mask.tolist() for mask in masks]


def test_an_object_that_cannot_be_stored_is_named():
    with pytest.raises(DataError, match="A label holds a set"):
        labels_of(as_loader(iter([IMAGES]), labels=[{"tags": {1}}] * 5))


def test_torch_datasets_and_loaders_of_detection():
    torch = pytest.importorskip("torch")
    pairs = [(torch.tensor(x), y) for x, y in zip(IMAGES, TARGETS, strict=True)]
    dataset = torch.utils.data.Subset(pairs, range(5))
    assert_are_the_targets(labels_of(dataset))
    assert_are_the_targets(labels_of(torch.utils.data.DataLoader(dataset)))
    unstacked = torch.utils.data.DataLoader(
        dataset, 2, collate_fn=lambda x: tuple(zip(*x, strict=True))
    )
    assert_are_the_targets(labels_of(unstacked))


def test_torchvisions_boxes_keep_their_meaning():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes([[1, 1, 2, 3]], format="XYWH", canvas_size=(4, 4))
    [label] = labels_of([(IMAGES[:1], [{"boxes": boxes, "labels": [7]}])])
    assert labelled_objects(label, (4, 4)).boxes.tolist() == [[1, 1, 3, 4]]
