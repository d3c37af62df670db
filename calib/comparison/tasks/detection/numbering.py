"""Which of the model's classes each label means.

COCO's 80 categories have ids from 1 to 90. DETR's classes are those ids, and YOLO's count from 0
without gaps. Other data sets count from 0 or from 1, whatever their model does.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from calib.comparison.tasks.detection.overlap import iou
from calib.data.boxes import Objects

_COCO_IDS = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_SAME_OBJECT = 0.5  # IoU.


def find_numbering(images: Iterable[tuple[Objects, Objects]]) -> dict[int, int]:
    """The usual numbering under which most labels agree with the float model's confident boxes.

    `images` are the labels and those boxes of each image.
    """
    votes: Counter[tuple[int, int]] = Counter()
    used: set[int] = set()
    declared: Collection[int] = ()
    for truth, found in images:
        used.update(truth.classes.tolist())
        declared = truth.categories or declared
        rows, columns = (iou(truth.boxes, found.boxes) >= _SAME_OBJECT).nonzero()
        votes.update(
            zip(truth.classes[rows].tolist(), found.classes[columns].tolist(), strict=True)
        )
    numberings = _numberings(sorted({*used, *declared}), are_declared=bool(declared))
    return max(numberings, key=lambda each: sum(votes[pair] for pair in each.items()))


def _numberings(ids: list[int], *, are_declared: bool) -> list[dict[int, int]]:
    """The likelier ones come first, since the first wins a tie."""
    numberings = [{i: i for i in ids}]
    if set(ids) <= set(_COCO_IDS):
        numberings.append({i: _COCO_IDS.index(i) for i in ids})
    if set(ids) <= set(range(len(_COCO_IDS))):
        numberings.append({i: _COCO_IDS[i] for i in ids})
    if are_declared:
        numberings += [{i: rank for rank, i in enumerate(ids, first)} for first in (0, 1)]
    return numberings + [{i: i + offset for i in ids} for offset in (-1, 1)]
