"""The figures and the gate of detection."""

import tracemalloc

import numpy as np
import pytest

from calib.comparison.tasks.detection.numbering import find_numbering
from calib.comparison.tasks.detection.precision import Matches
from calib.data.boxes import Objects
from calib.errors import DataError
from tests.comparison.tasks.scenes import HEIGHT, WIDTH, judged, rows, scenes, targets, worst
from tests.graphs import normal

pytest.importorskip("pycocotools")


def sized(box):
    return [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]


def test_map_is_that_of_cocoeval_with_crowds_ties_and_empty_images():
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    count, random = 30, np.random.default_rng(0)
    boxes, classes = scenes(count)
    labels = [
        [
            {"bbox": sized(box), "category_id": int(kind), "iscrowd": int(random.random() < 0.2)}
            for box, kind in zip(boxes[image], classes[image], strict=True)
        ][: image % 4]
        for image in range(count)
    ]
    found = np.zeros((count, 12, 6), np.float32)
    found[..., :4] = np.tile(boxes, (1, 4, 1)) + normal(count, 12, 4, scale=0.7)
    found[..., 4] = random.integers(1, 20, (count, 12)) / 20
    found[..., 5] = np.tile(classes, 4) + (random.random((count, 12)) < 0.2)

    truth = COCO()
    annotations = [x | {"image_id": i, "area": 1} for i, each in enumerate(labels) for x in each]
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(count)],
        "categories": [{"id": kind} for kind in range(8)],
        "annotations": [x | {"id": number} for number, x in enumerate(annotations, 1)],
    }
    truth.createIndex()
    results = [
        {"image_id": image, "bbox": sized(x[:4]), "score": x[4], "category_id": int(x[5])}
        for image in range(count)
        for x in found[image].astype(float)
    ]
    coco = COCOeval(truth, truth.loadRes(results), "bbox")
    coco.evaluate(), coco.accumulate(), coco.summarize()

    metrics = judged({"y": found}, {"y": found}, labels).metrics
    assert 0.05 < coco.stats[0] < 0.5
    assert [metrics["map"], metrics["map50"]] == pytest.approx(coco.stats[:2], abs=1e-9)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_sound_detector_passes_and_a_ruined_one_fails(count, labelled):
    boxes, classes = scenes(count)
    labels = targets(boxes + normal(count, 3, 4, scale=0.4), classes) if labelled else None
    wanted = rows(boxes, classes)
    sound = judged(wanted, rows(boxes + normal(count, 3, 4, seed=1, scale=0.03), classes), labels)
    assert sound.passed
    assert count == 1 or sound.drop_interval[0] <= sound.drop <= sound.drop_interval[1]
    for ruined in (rows(boxes + 2, classes), rows(boxes, classes + 1), rows(boxes, classes, 0)):
        assert judged(wanted, ruined, labels).passed is False


def test_the_interval_is_paired():
    boxes, classes = scenes(20)
    labels = targets(boxes + normal(20, 3, 4, scale=0.8), classes)
    row = judged(rows(boxes, classes), rows(boxes, classes, (0.8, 0.7, 0.6)), labels)
    assert row.accuracy < 0.7
    assert (row.drop, row.drop_interval) == (0, [0, 0])


def test_scores_that_keep_their_order_but_collapse_fail():
    boxes, classes = scenes(10)
    assert judged(rows(boxes, classes), rows(boxes, classes, (0.09, 0.08, 0.07))).passed is False


@pytest.mark.parametrize(
    ("labelled", "declared", "model"),
    [
        ([1, 18, 90], [1, 18, 90], [1, 18, 90]),  # COCO for DETR.
        ([1, 18, 90], [1, 18, 90], [0, 16, 79]),  # COCO for YOLO.
        ([0, 16, 79], [], [1, 18, 90]),  # YOLO's files for DETR.
        ([100, 300], [100, 200, 300], [0, 2]),
        ([1, 12, 13], [], [0, 11, 12]),
    ],
)
def test_labels_get_the_models_numbers(labelled, declared, model):
    boxes = scenes(1)[0][0, : len(model)]
    truth = Objects(boxes, np.array(labelled), categories=dict.fromkeys(declared, "any"))
    numbering = find_numbering([(truth, Objects(boxes, np.array(model)))])
    assert [numbering[each] for each in labelled] == model


def test_hugging_faces_targets_are_in_shares_of_the_image():
    boxes, classes = scenes(4)
    centres = np.concatenate(
        [
            (boxes[..., :2] + boxes[..., 2:]) / 2,
            np.diff(boxes.reshape(4, 3, 2, 2), axis=2)[:, :, 0],
        ],
        -1,
    )
    labels = {"boxes": centres / ([WIDTH, HEIGHT] * 2), "class_labels": classes}
    assert judged(rows(boxes, classes), rows(boxes, classes), labels).accuracy == pytest.approx(1)


def test_labels_that_do_not_fit_are_shown_with_the_outputs():
    boxes, classes = scenes(8)
    wanted = rows(boxes, classes)
    for labels, cause in (
        (np.arange(8), "labels of boxes"),
        (targets(boxes * 4, classes), "also moves its boxes"),
        ([[]] * 8, "at least one box"),
    ):
        with pytest.raises(DataError, match=rf"{cause}.*'y' float32 \[4, 8, 6\].*the labels are"):
            judged(wanted, wanted, labels, "detection")


def test_the_harmed_image_is_shown_with_its_boxes():
    boxes, classes = scenes(6)
    got = rows(boxes, classes)
    got["y"][5, 1, 4] = 0.1
    harmed, view = worst(rows(boxes, classes), got, targets(boxes, classes))
    assert (harmed, view.summary) == ([5], "2 of 3 boxes kept, 0 new")
    assert [len(x.boxes) for x in (view.reference, view.quantized, view.truth)] == [3, 2, 3]


def test_detections_are_not_held_in_memory():
    boxes = np.tile([0.0, 0, 5, 5], (100, 1))
    found = Objects(boxes, np.zeros(100, int), np.linspace(0, 1, 100))
    matches = Matches()
    tracemalloc.start()
    for _ in range(300):
        matches.add(found.only(slice(0)), found)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 4 * 300 * len(found)
