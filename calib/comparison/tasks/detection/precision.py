"""COCO's average precision. pycocotools matches each image's boxes as soon as they are found.

`COCOeval` would hold every box of the data set in memory. Here only the outcome of each match is
kept, on disk, and the precision is summed so that it can be had for resampled images too.
"""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from calib.data.boxes import Objects

RESAMPLES = 200
_THRESHOLDS = 10  # The IoUs from 0.5 to 0.95.
_RECALLS = np.linspace(0, 1, 101)
_MOST_OF_A_CLASS = 100  # In one image.
_ANY_AREA = [0, np.inf]
_BLOCK = 2**16  # How many numbers to work on at once.
_RECORD = np.dtype(
    [
        ("image", np.int32),
        ("category", np.int32),
        ("score", np.float32),
        ("hit", bool, _THRESHOLDS),
        ("ignored", bool, _THRESHOLDS),  # It lies in a crowd.
    ]
)


class Matches:
    """Which detections were right, over all images so far."""

    def __init__(self) -> None:
        from pycocotools.cocoeval import COCOeval

        self._coco = COCOeval(iouType="bbox")
        self._file = tempfile.TemporaryFile(prefix="calib-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._images = 0
        self._wanted: dict[int, list[int]] = defaultdict(list)  # By class, each true box's image.

    def add(self, truth: Objects, found: Objects) -> None:
        """Add one image."""
        assert found.scores is not None
        crowds = np.zeros(len(truth), bool) if truth.crowds is None else truth.crowds
        for category in truth.classes[~crowds].tolist():
            self._wanted[category].append(self._images)
        ranked = np.argsort(-found.scores, kind="stable")
        for category in np.unique(found.classes).tolist():
            rows = ranked[found.classes[ranked] == category][:_MOST_OF_A_CLASS]
            records = np.zeros(len(rows), _RECORD)
            records["image"], records["category"] = self._images, category
            records["score"] = found.scores[rows]
            if (same := truth.classes == category).any():
                matched = self._match(truth.boxes[same], crowds[same], found.boxes[rows])
                records["ignored"] = matched["dtIgnore"].T
                records["hit"] = (matched["dtMatches"].T > 0) & ~records["ignored"]
            self._file.write(records.tobytes())
        self._images += 1

    def mean_precisions(self) -> np.ndarray:
        """mAP at each IoU: a row for the images as they are, then one for each resample.

        The resamples depend on the number of images alone, so two models' are paired.
        """
        draws, count = np.random.default_rng(0), self._images
        weights = np.ones((1 + RESAMPLES, count), np.uint8)
        for row in weights[1:]:
            row[:] = np.bincount(draws.integers(count, size=count), minlength=count)
        sums, classes = np.zeros((len(weights), _THRESHOLDS)), np.zeros((len(weights), 1))
        for category, images in self._wanted.items():
            records = np.concatenate([x[x["category"] == category] for x in self._blocks()])
            records = records[np.argsort(-records["score"], kind="stable")]
            step = max(_BLOCK // max(len(records), len(images)), 1)
            for rows in (slice(start, start + step) for start in range(0, len(weights), step)):
                wanted = weights[rows, images].sum(axis=1, keepdims=True, dtype=np.int64)
                sums[rows] += _precisions(records, weights[rows], wanted) * (wanted > 0)
                classes[rows] += wanted > 0
        return np.divide(sums, classes, out=np.full_like(sums, np.nan), where=classes > 0)

    def _match(self, truth: np.ndarray, crowds: np.ndarray, ranked: np.ndarray) -> dict[str, Any]:
        """`COCOeval.evaluate` for one image and class. That method itself prints as it works."""
        coco, key = self._coco, (0, 0)
        coco._gts[key] = [
            entry | {"iscrowd": crowd, "ignore": crowd}
            for entry, crowd in zip(_entries(truth), crowds.tolist(), strict=True)
        ]
        coco._dts[key] = [entry | {"score": -entry["id"]} for entry in _entries(ranked)]
        coco.ious[key] = coco.computeIoU(*key)
        return coco.evaluateImg(*key, _ANY_AREA, _MOST_OF_A_CLASS)

    def _blocks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        yield np.zeros(0, _RECORD)
        while block := self._file.read(_BLOCK // 8 * _RECORD.itemsize):
            yield np.frombuffer(block, _RECORD)


def _entries(boxes: np.ndarray) -> list[dict[str, Any]]:
    sized = np.concatenate([boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).clip(0)], axis=1)
    return [
        {"id": number, "bbox": box, "area": box[2] * box[3]}
        for number, box in enumerate(sized.tolist(), 1)
    ]


def _precisions(ranked: np.ndarray, weights: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """One class's AP at each IoU, for each row of weights of the images."""
    counts = weights[:, ranked["image"]]
    result = np.zeros((len(weights), _THRESHOLDS))
    for threshold in range(_THRESHOLDS):
        is_hit = ranked["hit"][:, threshold]
        hits = counts[:, is_hit].cumsum(axis=1, dtype=np.int64)
        tries = (counts * ~ranked["ignored"][:, threshold]).cumsum(axis=1, dtype=np.int64)
        precision = hits / tries[:, is_hit].clip(1)
        # At each of 101 recalls, COCO takes the best precision at that recall or beyond.
        best = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(_RECALLS, hits / wanted.clip(1), side="right")
        result[:, threshold] = (best * np.diff(reached, axis=1, prepend=0)).sum(axis=1)
    return result / len(_RECALLS)
