"""The figures and the gate of segmentation, and which outputs are taken for it."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, zoom

import calib
from calib.errors import DataError
from tests.comparison.tasks.scenes import CLASSES, HEIGHT, WIDTH, chosen, judged, worst
from tests.graphs import normal


def smooth(count, channels, shrink=1, seed=0):
    noise = normal(count, channels, HEIGHT // shrink, WIDTH // shrink, seed=seed)
    blurred = gaussian_filter(noise, (0, 0, 8 / shrink, 8 / shrink))
    return 5 * blurred / blurred.std()


def mean_iou(truth, predicted):
    truth, predicted = truth[truth != 255], predicted[truth != 255]
    pairs = ((truth == kind, predicted == kind) for kind in np.union1d(truth, predicted))
    return np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])


LOGITS = smooth(6, CLASSES)
MASKS = (LOGITS + 0.3 * smooth(6, CLASSES, seed=1)).argmax(axis=1)
MASKS[:, :3] = 255


@pytest.mark.parametrize(
    "output",
    [LOGITS, LOGITS.transpose(0, 2, 3, 1), LOGITS.argmax(1), LOGITS.argmax(1)[:, None]],
    ids=["logits", "channels-last", "classes", "classes with an axis"],
)
def test_mean_iou_leaves_out_the_ignored_pixels(output):
    row = judged({"y": output}, {"y": output}, MASKS)
    assert row.metrics["miou"] == pytest.approx(mean_iou(MASKS, LOGITS.argmax(axis=1)))


def test_the_interval_is_paired():
    row = judged({"y": LOGITS}, {"y": 2 * LOGITS}, MASKS)
    assert (row.drop, row.drop_interval) == (0, [0, 0])


def test_small_logits_are_enlarged_to_masks_of_any_size():
    small = smooth(2, CLASSES, shrink=4)
    large = [
        zoom(x, (1, factor, factor), order=1, mode="nearest", grid_mode=True).argmax(axis=0)
        for x, factor in zip(small, (4, 5), strict=True)
    ]
    assert judged({"y": small}, {"y": small}, large).accuracy == pytest.approx(1)


@pytest.mark.parametrize("white", [1, 255, 1.0, 1 / 255])
@pytest.mark.parametrize("probabilities", [False, True])
def test_one_channel_is_the_foreground(white, probabilities):
    logits = LOGITS[:, :1]
    output = {"y": 1 / (1 + np.exp(-logits)) if probabilities else logits}
    truth = logits[:, 0] > 1
    row = judged(output, output, truth * white)
    assert row.metrics["miou"] == pytest.approx(mean_iou(truth * 1, (logits[:, 0] > 0) * 1))


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("count", [1, 6])
def test_a_sound_segmenter_passes_and_a_ruined_one_fails(count, labelled):
    logits, labels = LOGITS[:count], MASKS[:count] if labelled else None

    def passes(got):
        return judged({"y": logits}, {"y": got}, labels, "segmentation").passed

    assert passes(logits + 0.02 * smooth(count, CLASSES, seed=2))
    assert passes(logits + smooth(count, CLASSES, seed=2)) is False
    assert passes(np.zeros_like(logits)) is False


def test_losing_a_tiny_foreground_fails_though_nearly_all_pixels_agree():
    wanted = np.full((4, 1, HEIGHT, WIDTH), -5.5, np.float32)
    lost = wanted.copy()
    wanted[:, :, 4:6, 4:6] = 3
    row = judged({"mask": wanted}, {"mask": lost})
    assert row.metrics["pixel_agreement"] > 0.99
    assert row.passed is False


def test_segments_are_evident_without_labels():
    probabilities = np.exp(LOGITS[:, :2]) / np.exp(LOGITS[:, :2]).sum(axis=1, keepdims=True)
    for output in (LOGITS, probabilities, LOGITS.argmax(axis=1)):
        assert chosen({"y": output}) == "segmentation"


@pytest.mark.parametrize(
    ("output", "labels"),
    [
        (smooth(4, 3).repeat(2, 2).repeat(2, 3), None),
        (smooth(4, 3), None),
        (smooth(4, 2), None),
        (np.abs(smooth(4, 1)), None),
        (np.abs(smooth(4, 1)), np.abs(smooth(4, 1)[:, 0] * 20).astype(np.uint8)),
        (np.abs(smooth(4, 17, shrink=4)) / 20, None),
        (normal(4, 64, 8, 12), None),
    ],
    ids=["super-resolution", "denoising", "flow", "depth", "depth labels", "heat maps", "features"],
)
def test_other_pictures_are_not_taken_for_segments(output, labels):
    assert chosen({"y": output}, labels) != "segmentation"


def test_labels_that_do_not_fit_are_shown_with_the_outputs():
    wanted = {"y": LOGITS}
    for labels, cause in (
        (np.arange(6), "labels that are masks"),
        (LOGITS.argmax(axis=1) + 1, "go up to 6.*label_offset=-1"),
        ((LOGITS.argmax(axis=1) + 2) % CLASSES, "guessing would get"),
    ):
        with pytest.raises(DataError, match=rf"{cause}.*\[4, 6, 32, 48\].*the labels are int64"):
            judged(wanted, wanted, labels, "segmentation")
    with pytest.raises(DataError, match=r"an output of .*'y' float32 \[4, 10\]"):
        judged({"y": normal(4, 10)}, {}, None, "segmentation")


def test_another_class_may_be_the_ignored_one():
    task = calib.task("segmentation", ignore_index=99)
    row = judged({"y": LOGITS}, {"y": LOGITS}, np.where(MASKS == 255, 99, MASKS), task)
    assert row.accuracy == pytest.approx(mean_iou(MASKS, LOGITS.argmax(axis=1)))


def test_the_harmed_image_is_shown_with_its_masks():
    got = LOGITS.copy()
    got[4] = got[4, ::-1]
    harmed, view = worst({"y": LOGITS}, {"y": got}, MASKS)
    assert harmed == [4]
    assert np.array_equal(view.quantized.mask, got[4].argmax(axis=0))
    assert (view.truth.mask[:3] < 0).all()
