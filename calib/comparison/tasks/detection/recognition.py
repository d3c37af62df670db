"""Telling a detector's head from the shapes and the values of its float outputs."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from calib.comparison.tasks.detection.heads import Candidates, Columns, Coordinates, Finished, Head
from calib.comparison.tasks.images import input_size
from calib.comparison.tasks.steps import FloatRun

_IMAGES_SEEN = 16
_MOST_QUERIES = 1000  # DETR's kin have up to 900, and need no suppression. Anchors are more.
_MOST_SCORES = 1300  # LVIS has 1,203 classes.
_NEARLY_ALL = 0.99


def find_head(run: FloatRun, suppress_above: float) -> Head | None:
    if not any(_may_hold_boxes(output) for output in run.first.reference):
        return None
    seen = _Seen.of(run)
    shapes = [output.shape for output in run.first.reference]
    for find in (_separate, _end_to_end):
        if head := next(filter(None, (find(seen, at) for at in range(len(shapes)))), None):
            return head
    pairs = permutations(range(len(shapes)), 2)
    by_name = sorted(pairs, key=lambda pair: "box" not in run.names[pair[0]].lower())
    heads = (
        *(_boxes_and_scores(seen, *pair, suppress_above) for pair in by_name),
        *(_raw_yolo(seen, at, suppress_above) for at in range(len(shapes))),
    )
    return next(filter(None, heads), None)


def is_telling(head: Head, run: FloatRun) -> bool:
    """Whether no other kind of model would give such outputs."""
    if isinstance(head, Finished) and head.boxes.of(run.first.reference).ndim == 2:
        # One row for every image may be a classifier's probabilities.
        return any(len(head.boxes.of(step.reference)) != 1 for step in run)
    if not isinstance(head, Candidates) or len(head.positions) > 1 or not head.coordinates.relative:
        return True
    # Any sigmoid's output could pass for YOLO's with boxes from 0 to 1. But YOLO's is sparse.
    scores = (head.objectness or head.scores).of(run.first.reference)
    return scores.shape[1] > scores.shape[2] and bool(np.median(scores.max(axis=-1)) < 0.1)


def _may_hold_boxes(output: np.ndarray) -> bool:
    if output.ndim == 3:
        return 4 <= output.shape[2] <= _MOST_SCORES or 5 <= output.shape[1] < output.shape[2]
    return output.ndim == 2 and output.shape[1] in (4, 5, 6)


@dataclass(frozen=True)
class _Seen:
    """The outputs for the first images in which the model found anything."""

    run: FloatRun
    batches: list[list[np.ndarray]]

    @staticmethod
    def of(run: FloatRun) -> "_Seen":
        batches, images = [], 0
        for step in run:
            if all(output.size for output in step.reference):
                batches.append(step.reference)
                if any(output.ndim > 1 and output.any() for output in step.reference):
                    images += step.batch.samples
            if images >= _IMAGES_SEEN:
                break
        return _Seen(run, batches or [run.first.reference])

    def shape(self, position: int) -> tuple[int, ...]:
        return self.batches[0][position].shape

    def has_rows(self, position: int, widths: tuple[int, ...]) -> bool:
        """Whether the output is `[images, boxes, width]`, or lacks the axis of its one image."""
        shape = self.shape(position)
        is_alone = len(shape) == 2 and self.run.first.batch.samples == 1
        return (len(shape) == 3 or is_alone) and shape[-1] in widths

    def rows(self, part: Columns) -> np.ndarray:
        """A row for each box of all the images."""
        arrays = [part.of(outputs) for outputs in self.batches]
        return np.concatenate([x.reshape(-1, x.shape[-1] or 1) for x in arrays])

    def values(self, part: Columns) -> np.ndarray:
        return np.concatenate([part.of(outputs).ravel() for outputs in self.batches])

    def coordinates(self, part: Columns) -> Coordinates | None:
        """`None` for numbers that are no boxes, such as offsets from anchors."""
        boxes = self.rows(part)
        if boxes.dtype.kind not in "fi" or not len(boxes := boxes[boxes.any(axis=1)]):
            return None
        longest = max(input_size(self.run.first.batch))
        is_sized = (boxes[:, 2:] >= 0).all(axis=1).mean() >= _NEARLY_ALL
        are_corners = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() >= _NEARLY_ALL
        reach = float(np.quantile(np.abs(boxes), 0.9))
        if not (is_sized or are_corners) or (longest > 1 and reach > 8 * longest):
            return None
        # TensorFlow's detection API, which gives its output this name, puts the top first.
        y_first = self.run.names[part.position].startswith("detection_boxes")
        return Coordinates(not are_corners, relative=reach <= 2, y_first=y_first)

    def are_scores(self, part: Columns) -> bool:
        values = self.values(part)
        # Some models pad with a score of -1.
        return values.dtype.kind == "f" and _are_shares(values[values != -1])

    def are_classes(self, part: Columns) -> bool:
        values = self.values(part)
        return values.dtype.kind in "fiu" and bool(((values % 1 == 0) & (values >= -1)).all())


def _separate(seen: _Seen, at: int) -> Finished | None:
    """Boxes, scores and classes in outputs of their own; MMDetection joins the first two."""
    if not seen.has_rows(at, (4, 5)):
        return None
    others = [other for other in range(len(seen.run.names)) if other != at]
    lengths = (seen.shape(at)[:-1], (*seen.shape(at)[:-1], 1))
    alike = [Columns(other) for other in others if seen.shape(other) in lengths]
    offered = alike if seen.shape(at)[-1] == 4 else [Columns(at, 4)]
    # Classes that are all 0 or 1 could pass for scores, so whole numbers come last.
    scores = min(filter(seen.are_scores, offered), key=seen.are_classes, default=None)
    classes = next((x for x in alike if x != scores and seen.are_classes(x)), None)
    boxes = Columns(at, slice(4))
    if scores is None or (coordinates := seen.coordinates(boxes)) is None:
        return None
    if classes is None and (coordinates.centred or seen.shape(at)[-2] > _MOST_QUERIES):
        return None  # These are the candidates of a model of one class.
    images = seen.shape(at)[:-2] or (1,)
    counts = (x for x in others if seen.shape(x) in (images, (*images, 1)))
    spare = (x for x in counts if Columns(x) not in (scores, classes))
    count = next((x for x in spare if seen.shape(x) and seen.are_classes(Columns(x))), None)
    return Finished(boxes, scores, classes, coordinates, count)


def _end_to_end(seen: _Seen, at: int) -> Finished | None:
    """Rows of two corners, a score and a class."""
    if not seen.has_rows(at, (6,)) or seen.shape(at)[-2] > _MOST_QUERIES:
        return None
    coordinates = seen.coordinates(boxes := Columns(at, slice(4)))
    if coordinates is None or coordinates.centred:
        return None
    for scores, classes in permutations((Columns(at, 4), Columns(at, 5))):
        if seen.are_scores(scores) and seen.are_classes(classes):
            return Finished(boxes, scores, classes, coordinates)
    return None


def _boxes_and_scores(seen: _Seen, at: int, other: int, above: float) -> Candidates | None:
    """DETR's boxes and logits, or an SSD's boxes and probabilities."""
    shape = seen.shape(other)
    if len(shape) != 3 or seen.shape(at) != (*shape[:2], 4):
        return None
    boxes, scores = Columns(at), Columns(other)
    values = seen.rows(scores)
    if values.dtype.kind != "f" or (coordinates := seen.coordinates(boxes)) is None:
        return None
    width, winners = shape[2], values.argmax(axis=1)
    background = 0 if (winners == 0).mean() > 0.5 else width - 1
    if _are_shares(values):
        is_softmax = width > 1 and np.allclose(values.sum(axis=1), 1, atol=0.01)
        is_dense = shape[1] > _MOST_QUERIES or not coordinates.centred
        return Candidates(
            boxes,
            scores,
            coordinates,
            background=background if is_softmax else None,
            suppress_above=above if is_dense else None,
        )
    # Most queries find nothing. With a softmax, the class for that wins them; with sigmoids,
    # all their logits are well below 0.
    last_wins = width > 10 and (winners == width - 1).mean() > 0.5
    is_softmax = width > 1 and (last_wins or np.median(values.max(axis=1)) > -1)
    return Candidates(
        boxes,
        scores,
        coordinates,
        "softmax" if is_softmax else "sigmoid",
        background if is_softmax else None,
        suppress_above=above if shape[1] > _MOST_QUERIES else None,
    )


def _raw_yolo(seen: _Seen, at: int, above: float) -> Candidates | None:
    """YOLOv5's `[images, anchors, 5 + classes]` or YOLOv8's `[images, 4 + classes, anchors]`."""
    if len(shape := seen.shape(at)) != 3 or seen.batches[0][at].dtype.kind != "f":
        return None
    for transposed in (shape[1] < shape[2], shape[1] >= shape[2]):
        if not 5 <= shape[1 if transposed else 2] <= _MOST_SCORES:
            continue
        boxes, scores = Columns(at, slice(4), transposed), Columns(at, slice(4, None), transposed)
        values = seen.rows(scores)
        coordinates = seen.coordinates(boxes) if _are_shares(values) else None
        if coordinates is None or np.allclose(
            values.sum(1) + seen.rows(boxes).sum(1), 1, atol=0.01
        ):
            continue  # Rows that add up to 1 are a softmax, as over each token's tags.
        if not _has_objectness(values, usually=not transposed):
            return Candidates(boxes, scores, coordinates, suppress_above=above)
        objectness, scores = (Columns(at, x, transposed) for x in (slice(4, 5), slice(5, None)))
        return Candidates(boxes, scores, coordinates, objectness=objectness, suppress_above=above)
    return None


def _has_objectness(scores: np.ndarray, *, usually: bool) -> bool:
    """Whether the first score says that there is any object, and not that it is of class 0."""
    if scores.shape[1] == 1:
        return False
    first, others = scores[:, 0] > 0.25, scores[:, 1:].max(axis=1) > 0.25
    if first.any():  # An object has a class too, while one of class 0 has no other.
        return bool(others[first].mean() > 0.5)
    # Behind an objectness, nothing trains the classes' scores to be low where there is no object.
    return bool(others.mean() > 0.1) if others.any() else usually


def _are_shares(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1 + 1e-3)).all())
