"""What the tasks on images share: the input's size, and the names of the classes."""

from collections.abc import Mapping

import numpy as np

from calib.comparison.tasks.steps import FloatRun
from calib.data import Batch
from calib.data.annotations import refuse_faulty
from calib.data.geometry import Size

_MOST_CHANNELS = 4


def input_image(batch: Batch) -> np.ndarray | None:
    return next((array for array in batch.inputs if array.ndim == 4), None)


def is_channels_last(images: np.ndarray) -> bool:
    return images.shape[3] <= _MOST_CHANNELS < images.shape[1]


def input_size(batch: Batch) -> Size:
    """The height and width of the model's input; 1 by 1 if it takes no image."""
    if (images := input_image(batch)) is None:
        return 1, 1
    height, width = images.shape[1:3] if is_channels_last(images) else images.shape[2:]
    return height, width


def check_labels(run: FloatRun) -> None:
    """Refuse boxes or masks that were found beside the images, but could not be read."""
    for step in run:
        refuse_faulty(step.batch.labels)


def class_names(run: FloatRun) -> Mapping[int, str]:
    """A Hugging Face model brings them along."""
    return getattr(run.card and run.card.config, "id2label", None) or {}
