"""COCO's JSON file of instances."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.annotations import Annotations, Framing
from calib.data.boxes import Objects, from_top_left, in_pixels
from calib.data.geometry import Size
from calib.data.sources.labels.finder import Finder
from calib.errors import DataError
from calib.files import read_text

MAX_MIB = 1024
_UNUSED = ("segmentation", "keypoints")  # They take most of a file's memory.


def read_coco(path: Path, folder: Path, files: list[Path]) -> Annotations:
    """The folder's images that the file lists, with or without objects. It may list others."""
    content = _load(path)
    try:
        images = _listed(content["images"], Finder(folder, files), path)
        categories = {_whole(x["id"]): str(x.get("name") or x["id"]) for x in content["categories"]}
        by_image = defaultdict(list)
        for annotation in content["annotations"]:
            by_image[str(annotation["image_id"])].append(annotation)
        if unknown := by_image.keys() - {str(image["id"]) for image in content["images"]}:
            raise DataError(f"{path} has boxes for the image id {min(unknown)}, but no such image.")
        kept = [file for file in files if file in images]
        sizes = [_size(images[file]) for file in kept]
        objects = [_objects(by_image[str(images[file]["id"])], categories) for file in kept]
    except KeyError as error:
        raise DataError(f"{path} is not COCO's format for boxes: an entry lacks {error}.") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise DataError(f"{path} is not COCO's format for boxes: {error}.") from None

    def read(row: int, framing: Framing) -> Objects:
        shares = objects[row].boxes / in_pixels(np.ones(4), sizes[row] or framing.shown)
        placed = Objects(shares, objects[row].classes, None, objects[row].crowds, categories)
        return framing.objects(placed, sizes[row], f"its entry in {path}")

    return Annotations(kept, read)


def _load(path: Path) -> dict[str, Any]:
    def lighter(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if key not in _UNUSED}

    text = read_text(path, "COCO file", MAX_MIB, DataError)
    try:
        content = json.loads(text, object_hook=lighter)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        raise DataError(f"{path} is not a COCO file, which has 'images' and 'annotations'.")
    return {"categories": [], **content}


def _listed(images: list[dict[str, Any]], finder: Finder, path: Path) -> dict[Path, dict[str, Any]]:
    found: dict[Path, dict[str, Any]] = {}
    for image in images:
        name = str(image.get("file_name") or image.get("coco_url") or image["file_name"])
        matches = finder.matches(name)
        if len(matches) > 1:
            raise DataError(f"{path} lists {name!r}, which fits {matches[0]} and {matches[1]}.")
        if matches and found.setdefault(matches[0], image) is not image:
            raise DataError(f"{path} lists {matches[0]} twice.")
    if len({str(image["id"]) for image in images}) < len(images):
        raise DataError(f"{path} gives two images the same id.")
    return found


def _size(image: dict[str, Any]) -> Size | None:
    height, width = (_whole(image.get(side) or 0) for side in ("height", "width"))
    return (height, width) if height > 0 and width > 0 else None


def _objects(annotations: list[dict[str, Any]], categories: dict[int, str]) -> Objects:
    for each in annotations:
        box = np.array(each["bbox"], np.float64)
        if box.shape != (4,) or not np.isfinite(box).all() or box[2:].min() < 0:
            raise ValueError(f"the bbox {each['bbox']} is not [left, top, width, height]")
        if categories and _whole(each["category_id"]) not in categories:
            raise ValueError(f"the category_id {each['category_id']} is not in 'categories'")
    boxes = np.array([each["bbox"] for each in annotations], np.float64).reshape(-1, 4)
    return Objects(
        from_top_left(boxes),
        np.array([_whole(each["category_id"]) for each in annotations], np.int64),
        crowds=np.array([_whole(each.get("iscrowd") or 0) for each in annotations], bool),
    )


def _whole(value: Any) -> int:
    """Tools write numbers as text and as floats too."""
    if not (number := float(value)).is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)
