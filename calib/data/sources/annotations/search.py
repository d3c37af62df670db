"""Open the annotations that a user names, or find them where data sets keep them."""

import os
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from calib.data.annotations import Annotations, with_faults_deferred
from calib.data.sources.annotations.coco import read_coco
from calib.data.sources.annotations.masks import read_masks
from calib.data.sources.annotations.partners import is_named_as_mask, pair_up
from calib.data.sources.annotations.yolo import has_boxes, read_yolo
from calib.data.sources.labels.folder import has_classes
from calib.data.sources.labels.splits import refuse_splits
from calib.data.sources.listing import IMAGE_SUFFIXES, find_files, subfolders
from calib.errors import CalibWarning, DataError
from calib.files import note_inputs, read_text
from calib.text import counted

_IMAGE_FOLDERS = ("images", "imgs", "img", "jpegimages", "leftimg8bit")
_LABEL_FOLDERS = ("labels", "masks", "annotations", "segmentationclass", "gtfine")
_COCO_NAME = re.compile(r"annotations|coco|instances|labels", re.IGNORECASE)
# COCO's training file takes half a minute to read, which calibration has no use for.
_MAX_FOUND_MIB = 64
_SNIFFED = 50


def named_annotations(path: Path, folder: Path, files: list[Path]) -> Annotations:
    """`path` is a COCO file, or a folder of YOLO's files or of masks."""
    if path.is_dir():
        if path.resolve() != folder.resolve():
            files = [file for file in files if path.resolve() not in file.resolve().parents]
        folder, files = _images_of(folder, files)
        split = path / folder.resolve().name  # As in `labels/val` for `images/val`.
        is_split = split.is_dir() and split.resolve() != folder.resolve()
        found = _in_folder(split if is_split else path, folder, files, is_named=True)
    else:
        found = read_coco(path, folder, files)
        _warn_of_unlabelled(path, files, found)
    if found is None or not found.files:
        raise DataError(
            f"{path} labels no image of {folder}, such as {files[0].name if files else 'any'}. "
            "It must be a COCO file that lists them, or a folder with a YOLO .txt file or a PNG "
            "mask of the same name for each."
        )
    return found


def find_annotations(folder: Path, files: list[Path]) -> Annotations | None:
    """The only ones in the usual places. Between several, the user must choose."""
    folder, files = _images_of(folder, files)
    if has_classes(folder, files):
        return None
    try:
        found = _search(folder, files)
    except DataError as error:
        _warn(f"{error} So the images have no labels.")
        return None
    if found is None or found.read is None:
        return found
    return Annotations(found.files, with_faults_deferred(found.read, found.files))


def _search(folder: Path, files: list[Path]) -> Annotations | None:
    found = {path: read_coco(path, folder, files) for path in _coco_files(folder)}
    found = {path: each for path, each in found.items() if 2 * len(each.files) > len(files)}
    found = {path: x for path, x in found.items() if _is_for(path, folder)} or found
    for home in (folder, *_parallel_folders(folder)):
        if (each := _in_folder(home, folder, files, is_named=False)) is not None:
            found[home] = each
    if len(found) > 1:
        first, second, *_ = found
        _warn(f"{first} and {second} both label {folder}. Name one as `labels` (--labels).")
        kept = min((each.files for each in found.values()), key=len)
        return Annotations(kept, None)
    for path, each in found.items():
        if path.is_file():
            _warn_of_unlabelled(path, files, each)
    return next(iter(found.values()), None)


def _images_of(folder: Path, files: list[Path]) -> tuple[Path, list[Path]]:
    """A data set's own folder stands for its `images`, if its labels lie beside those."""
    names = {name.lower(): name for name in subfolders(folder)}
    inner = [folder / names[name] for name in _IMAGE_FOLDERS if name in names]
    if len(inner) != 1 or names.keys().isdisjoint(_LABEL_FOLDERS):
        return folder, files
    if not (inside := [file for file in files if inner[0] in file.parents]):
        return folder, files
    refuse_splits(inner[0], subfolders(inner[0]))
    return inner[0], inside


def _in_folder(
    home: Path, folder: Path, files: list[Path], *, is_named: bool
) -> Annotations | None:
    present = find_files(home)
    texts = [path for path in present if path.suffix.lower() == ".txt"]
    is_beside = home.resolve() == folder.resolve()
    pairs = pair_up(files, folder, texts, home) if texts else {}
    filled = (text for text in pairs.values() if text.stat().st_size)
    if pairs and ((is_named and not is_beside) or any(map(has_boxes, islice(filled, _SNIFFED)))):
        note_inputs(pairs.values())
        return read_yolo(files, pairs)

    masks = [path for path in present if path.suffix.lower() in IMAGE_SUFFIXES]
    if is_beside:
        masks = [path for path in masks if is_named_as_mask(path)] or [
            path for path in masks if is_named and path.suffix.lower() == ".png"
        ]
        among = {home.resolve() / mask.relative_to(home) for mask in masks}
        files = [x for x in files if home.resolve() / x.relative_to(folder) not in among]
    pairs = pair_up(files, folder, masks, home) if masks else {}
    if not pairs or (is_beside and not is_named and 2 * len(pairs) <= len(files)):
        return None
    note_inputs(pairs.values())
    _warn_of_unlabelled(home, files, found := read_masks(pairs))
    return found


def _parallel_folders(folder: Path) -> Iterator[Path]:
    """`labels/val` for `images/val`, and the like."""
    # Path.absolute would keep "..", and Path.resolve would follow a link out of the data set.
    whole = Path(os.path.abspath(folder))  # noqa: PTH100
    for level in (whole, whole.parent):
        if level.name.lower() in _IMAGE_FOLDERS:
            for name in subfolders(level.parent):
                home = level.parent / name / whole.relative_to(level)
                if name.lower() in _LABEL_FOLDERS and home.is_dir():
                    yield home


def _coco_files(folder: Path) -> Iterator[Path]:
    """Those in the folder, or in an `annotations` near it, or beside it under a telling name."""
    whole = Path(os.path.abspath(folder))  # noqa: PTH100
    roots = [whole, whole.parent]
    if whole.parent.name.lower() in _IMAGE_FOLDERS:
        roots.append(whole.parent.parent)
    beside = whole.parent.glob("*.json")
    candidates = [
        *islice(whole.glob("*.json"), _SNIFFED),
        *(path for path in beside if _COCO_NAME.search(path.name) or path.stem == whole.name),
        *(path for root in roots for path in islice(root.glob("annotations/*.json"), _SNIFFED)),
    ]
    # Splits often use the same names for other images.
    is_training = "train" in whole.name.lower()
    for path in sorted(set(candidates)):
        is_other_split = path.parent != whole and "train" in path.name.lower() and not is_training
        if not is_other_split and "keypoints" not in path.name and _has_coco_boxes(path):
            yield path


def _has_coco_boxes(path: Path) -> bool:
    try:
        text = read_text(path, "COCO file", _MAX_FOUND_MIB, DataError)
    except DataError:
        return False
    return all(f'"{key}"' in text for key in ("images", "annotations", "bbox"))


def _is_for(path: Path, folder: Path) -> bool:
    return path.parent.resolve() == folder.resolve() or folder.resolve().name in path.stem


def _warn_of_unlabelled(path: Path, files: list[Path], found: Annotations) -> None:
    if found.files and (others := sorted(set(files) - set(found.files))):
        _warn(
            f"{path} does not label {counted(len(others), 'image')}, such as {others[0]}. "
            "Such images are left out."
        )


def _warn(message: str) -> None:
    warnings.warn(message, CalibWarning, stacklevel=3)
