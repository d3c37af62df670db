"""How much boxes overlap."""

import numpy as np

from calib.data.boxes import Objects

_MOST_CANDIDATES = 3000  # A ruined model may be sure of every anchor.


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union, with a row for each of the first boxes."""
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum(first[:, None, 2:], second[:, 2:])
    shared = (bottom_right - top_left).clip(0).prod(axis=2)
    union = _areas(first)[:, None] + _areas(second) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def best_iou(wanted: Objects, found: Objects) -> np.ndarray:
    """For each wanted box, its IoU with the closest found one of its class."""
    same_class = wanted.classes[:, None] == found.classes
    return (iou(wanted.boxes, found.boxes) * same_class).max(axis=1, initial=0)


def suppress(ranked: Objects, above: float, most: int) -> Objects:
    """Non-maximum suppression in each class, of boxes that come best first."""
    waiting = np.arange(min(len(ranked), _MOST_CANDIDATES))
    kept: list[int] = []
    while len(waiting) and len(kept) < most:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        is_duplicate = ranked.classes[waiting] == ranked.classes[best]
        rivals = ranked.boxes[waiting[is_duplicate]]
        is_duplicate[is_duplicate] = iou(ranked.boxes[best, None], rivals)[0] > above
        waiting = waiting[~is_duplicate]
    return ranked.only(np.array(kept, np.intp))


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1)
