"""Reading labels as a class for each pixel."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.comparison.tasks.segmentation.maps import ClassMap
from calib.comparison.tasks.steps import FloatRun
from calib.data.annotations import UNLABELLED

_WHITE = 255


@dataclass(frozen=True)
class Masks:
    """How the labels hold their classes.

    Attributes:
        classes: One more than the highest.
        levels: How many different values occur.
        ignored: The value of pixels that do not count. Negative ones never do.
        scale: 255 for masks that torchvision's `ToTensor` has divided by that.
        black_and_white: Whether light pixels are the foreground, and dark ones the background.
    """

    classes: int
    levels: int
    ignored: int
    scale: int = 1
    black_and_white: bool = False

    def read(self, label: Any) -> np.ndarray:
        values = np.rint(_plane(label) * float(self.scale)).astype(np.int64)
        if self.black_and_white:
            return np.where(values < 0, UNLABELLED, values > _WHITE // 2)
        return np.where((values < 0) | (values == self.ignored), UNLABELLED, values)


def is_mask(label: Any) -> bool:
    return isinstance(label, np.ndarray) and label.dtype.kind in "biuf" and _plane(label).ndim == 2


def find_masks(run: FloatRun, found: ClassMap, ignored: int) -> Masks | None:
    """`None` for labels that are no masks, such as classes, pictures or depths."""
    values: set[float] = set()
    for step in run:
        assert step.batch.labels is not None
        for label in step.batch.labels:
            if not is_mask(label) or len(values) > 2**12:
                return None
            values.update(np.unique(label).astype(np.float64).tolist())
    levels = np.array(sorted(values))
    scale = 1 if (levels == np.rint(levels)).all() or levels.max() > 1 else _WHITE
    if not np.allclose(levels * scale, classes := np.rint(levels * scale), rtol=0, atol=1e-3):
        return None
    # Binary masks are often white on black, perhaps with grey edges. There 255 is no void.
    if found.classes == 2 and classes.max() == _WHITE:
        greys = set(classes[classes > 0].tolist()) - {_WHITE}
        if not greys or len(greys) > 2:
            return Masks(2, len(classes), ignored, scale, black_and_white=True)
    return Masks(int(classes[classes != ignored].max(initial=0)) + 1, len(classes), ignored, scale)


def _plane(label: np.ndarray) -> np.ndarray:
    return label.squeeze() if label.ndim == 3 else label
