"""The same objects, in the layout of each family of detectors."""

import numpy as np
import pytest

import calib
from calib.errors import DataError
from tests.comparison.tasks.scenes import (
    CLASSES,
    HEIGHT,
    WIDTH,
    chosen,
    judged,
    referenced,
    rows,
    runner,
    scenes,
    targets,
)
from tests.graphs import normal

pytest.importorskip("pycocotools")

COUNT = 5
BOXES, KINDS = scenes(COUNT)
SCALE = np.array([WIDTH, HEIGHT] * 2)
SCORES = np.tile(np.float32([0.9, 0.8, 0.7]), (COUNT, 1))


def candidates(count, copies=1):
    """Corners, and 1 at each object's class. The other candidates are background."""
    boxes, hot = np.tile([20.0, 10, 26, 18], (COUNT, count, 1)), np.zeros((COUNT, count, CLASSES))
    for copy in range(copies):
        boxes[:, 3 * copy : 3 * copy + 3] = BOXES + 0.1 * copy
        hot[:, 3 * copy : 3 * copy + 3] = np.eye(CLASSES)[KINDS] * (1 - 0.02 * copy)
    return boxes, hot


def centred(boxes):
    return np.concatenate(
        [(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1
    )


def detr():
    boxes, hot = candidates(20)
    logits = np.concatenate([hot, 1 - hot.sum(-1, keepdims=True)], -1) * 8 - 3
    return {"logits": logits, "pred_boxes": centred(boxes) / SCALE}


def rt_detr():
    boxes, hot = candidates(20)
    return {"a": centred(boxes) / SCALE, "b": hot * 8 - 5}


def ssd():
    boxes, hot = candidates(30, copies=3)
    scores = np.concatenate([1 - hot.sum(-1, keepdims=True), hot], -1)
    return {"scores": scores, "boxes": boxes / SCALE}


def yolov5():
    boxes, hot = candidates(90, copies=3)
    objectness = hot.sum(-1, keepdims=True)
    return {"y": np.concatenate([centred(boxes), objectness, hot + 0.6 * (objectness == 0)], -1)}


def yolov8():
    boxes, hot = candidates(90, copies=3)
    return {"y": np.concatenate([centred(boxes), hot], -1).swapaxes(1, 2)}


def yolov8_anchors_first():
    return {"y": yolov8()["y"].swapaxes(1, 2) / [*SCALE, *[1] * CLASSES]}


def end_to_end():
    return rows(BOXES, KINDS)


def torchvision():
    """The number of boxes varies: later images have some unlikely ones too."""

    def padded(values, filler):
        return [
            np.concatenate([x, np.full((i, *x.shape[1:]), filler, x.dtype)])
            for i, x in enumerate(values)
        ]

    return {"boxes": padded(BOXES, 1), "labels": padded(KINDS, 2), "scores": padded(SCORES, 0.01)}


def tensorflow():
    def padded(values):
        return np.concatenate([values, values], axis=1).astype(np.float32)

    return {
        "detection_boxes": padded((BOXES / SCALE)[..., [1, 0, 3, 2]]),
        "detection_classes": padded(KINDS),
        "detection_scores": padded(SCORES),
        "num_detections": np.full(COUNT, 3, np.float32),
    }


def mmdetection():
    return {"dets": np.concatenate([BOXES, SCORES[..., None]], -1), "labels": KINDS}


HEADS = [detr, rt_detr, ssd, yolov5, yolov8, yolov8_anchors_first]
HEADS += [end_to_end, torchvision, tensorflow, mmdetection]


@pytest.mark.parametrize("head", HEADS)
def test_a_head_is_evident_and_gives_the_objects_once_each(head):
    with referenced(head()) as reference:
        assert reference.task_name == "detection"
        views = []
        reference.score(runner(head()), "any", lambda step, _, by: views.append(by.view(step, 0)))
    found = sorted(views[0].quantized.boxes)
    assert np.array([box[:4] for box in found]) * SCALE == pytest.approx(BOXES[0], abs=1e-3)
    assert [int(box.label) for box in found] == (KINDS[0] + (head is ssd)).tolist()
    assert judged(head(), head(), targets(BOXES, KINDS)).metrics["map"] == pytest.approx(1)


def test_a_yolov5_of_one_class_is_not_taken_for_finished_boxes():
    raw = yolov5()["y"][..., :6].copy()
    raw[..., 5] = 1
    row = judged({"y": raw}, {"y": raw}, targets(BOXES, KINDS * 0))
    assert row.metrics["map"] == pytest.approx(1)


def test_a_model_may_find_nothing_in_the_first_image_or_in_all():
    wanted = torchvision()
    wanted = {name: [values[0][:0], *values[1:]] for name, values in wanted.items()}
    assert judged(wanted, wanted).passed
    row = judged(wanted, {name: [x[:0] for x in values] for name, values in wanted.items()})
    assert (row.passed, row.metrics["map_vs_float"]) == (False, 0)


@pytest.mark.parametrize(
    "outputs",
    [
        {"hidden": normal(4, 50, 32)},
        {"tags": np.full((4, 50, 9), 1 / 9, np.float32)},
        {"activations": np.random.default_rng(0).random((4, 50, 32), np.float32)},
        {"offsets": normal(4, 50, 4), "logits": normal(4, 50, 7, seed=1)},
        {"pose": normal(4, 6)},
        {"probabilities": [np.float32([[0.1, 0.1, 0.1, 0.1, 0.6]])], "class": [np.array([4])]},
    ],
    ids=lambda outputs: next(iter(outputs)),
)
def test_other_outputs_are_not_taken_for_boxes(outputs):
    assert chosen(outputs) != "detection"


def test_an_unknown_head_is_refused_with_its_shapes_and_read_by_a_decoder():
    packed = {"y": rows(BOXES, KINDS)["y"].reshape(COUNT, -1)}
    labels = targets(BOXES, KINDS)
    with pytest.raises(DataError, match=r"decoder=.*'y' float32 \[4, 48\].*labels are object"):
        judged(packed, packed, labels, "detection")

    def decoder(outputs):
        return [(x[:, :4], x[:, 4], x[:, 5]) for x in outputs[0].reshape(-1, 8, 6)]

    row = judged(packed, packed, labels, calib.task("detection", decoder=decoder))
    assert row.metrics["map"] == pytest.approx(1)
    with pytest.raises(DataError, match=r"a decoder that returns.*boxes for 1 of 4 images"):
        judged(packed, packed, None, calib.task("detection", decoder=lambda x: decoder(x)[:1]))
