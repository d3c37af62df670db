"""Pair each image with the file of the same name that labels it."""

import re
from collections import defaultdict
from pathlib import Path

from calib.data.sources.labels.finder import folded
from calib.errors import DataError

# What a mask's name may add to its image's. Cityscapes adds to both.
_MASK_ENDING = re.compile(
    r"[-_. ](mask|label|labels|seg|segmentation|gt|gtfine_labeltrainids)$", re.IGNORECASE
)
_IMAGE_ENDING = re.compile(r"_leftimg8bit$")


def is_named_as_mask(path: Path) -> bool:
    return _MASK_ENDING.search(path.stem) is not None


def pair_up(images: list[Path], folder: Path, labels: list[Path], home: Path) -> dict[Path, Path]:
    """`labels` are under `home`, in the same subfolders as their images or in any others."""
    by_name = defaultdict(list)
    for label in labels:
        name = folded(label.stem)
        for key in {name, _MASK_ENDING.sub("", name)}:
            by_name[key].append(label)
    pairs: dict[Path, Path] = {}
    borrowed: dict[Path, Path] = {}
    for image in images:
        names = {folded(image.name), _IMAGE_ENDING.sub("", folded(image.stem))}
        named = [label for name in sorted(names) for label in by_name[name] if label != image]
        place = home / image.parent.relative_to(folder)
        if beside := [label for label in named if label.parent == place]:
            pairs[image] = _only(beside, image)
        elif named and not (place.is_dir() and place != home):
            borrowed[image] = _only(named, image)
    taken = {label: image for image, label in pairs.items()}
    for image, label in borrowed.items():
        if taken.setdefault(label, image) == image:
            pairs[image] = label
        elif taken[label] in borrowed:
            raise DataError(f"{label} could label {taken[label]} or {image}.")
    return {image: pairs[image] for image in images if image in pairs}


def _only(labels: list[Path], image: Path) -> Path:
    if len(labels) > 1:
        raise DataError(
            f"{labels[0]} and {labels[1]} could both label {image}. Give the folder of one as "
            "`labels` (--labels)."
        )
    return labels[0]
