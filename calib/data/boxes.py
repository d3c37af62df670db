"""The objects in one image: as labelled, or as a detector found them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calib.data.geometry import Size
from calib.errors import DataError


@dataclass(frozen=True, eq=False)
class Objects:
    """Boxes with their classes.

    Attributes:
        boxes: `[count, 4]`: left, top, right and bottom, in the pixels of the model's input.
        classes: The number of each box's class.
        scores: How sure a detector is of each box. Labels have none.
        crowds: Which labelled boxes hold a crowd, inside which a detection is not an error.
        categories: The id and name of every class that the label file declares, if it does.
    """

    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray | None = None
    crowds: np.ndarray | None = None
    categories: Mapping[int, str] | None = None

    def __len__(self) -> int:
        return len(self.boxes)

    def only(self, rows: np.ndarray | slice) -> "Objects":
        return replace(
            self,
            boxes=self.boxes[rows],
            classes=self.classes[rows],
            scores=None if self.scores is None else self.scores[rows],
            crowds=None if self.crowds is None else self.crowds[rows],
        )

    def with_area(self) -> "Objects":
        """Without the boxes that enclose nothing."""
        return self.only(np.minimum(*(self.boxes[:, 2:] - self.boxes[:, :2]).T) > 0)


def from_centres(boxes: np.ndarray) -> np.ndarray:
    """Corners, from the centre, width and height."""
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def from_top_left(boxes: np.ndarray) -> np.ndarray:
    """Corners, from COCO's top left corner, width and height."""
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def in_pixels(boxes: np.ndarray, size: Size) -> np.ndarray:
    """From shares of an image's width and height."""
    return boxes * np.array([size[1], size[0]] * 2)


def labelled_objects(label: Any, size: Size) -> Objects:
    """The objects of a target as torchvision or Hugging Face has it, for an input of `size`."""
    if isinstance(label, Objects):
        return label
    try:
        if isinstance(label, list):  # CocoDetection's annotations.
            boxes = from_top_left(_four_wide([each["bbox"] for each in label]))
            classes = [each["category_id"] for each in label]
            crowds = [each.get("iscrowd", 0) for each in label]
        elif "class_labels" in label:  # From a Hugging Face image processor.
            boxes = in_pixels(from_centres(_four_wide(label["boxes"])), size)
            classes, crowds = label["class_labels"], label.get("iscrowd")
        elif set(label) == {"image_id"}:  # torchvision's wrapper, for an image without objects.
            boxes, classes, crowds = _four_wide([]), [], None
        else:
            boxes, classes = _four_wide(label["boxes"]), label["labels"]
            crowds = label.get("iscrowd")
        if crowds is not None and len(crowds) != len(boxes):
            crowds = None  # A transform dropped boxes, and left this field as it was.
        numbers = np.array(classes, np.int64).reshape(len(boxes))
    except (KeyError, IndexError, TypeError, ValueError):
        raise DataError(
            "A label for detection is a dict of 'boxes' (left, top, right and bottom, in the "
            "input's pixels) and as many 'labels', or a list of COCO annotations."
        ) from None
    return Objects(boxes, numbers, crowds=None if crowds is None else np.array(crowds, bool))


def _four_wide(boxes: Any) -> np.ndarray:
    return np.array(boxes, np.float64).reshape(len(boxes), 4)
