"""Tell what kind of data a path holds."""

import glob
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from calib.data.sources.images import idx, tfrecords
from calib.data.sources.listing import IMAGE_SUFFIXES, LABEL_FILES, find_files
from calib.errors import DataError
from calib.files import note_inputs

_UNDECODABLE = (".arw", ".cr2", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef")
_PICKLES = (".joblib", ".pickle", ".pkl", ".pt", ".pth")


class Kind(Enum):
    """In a folder that has as many files of two kinds, the earlier kind wins."""

    IMAGES = "images"
    NUMPY = "NumPy files"
    RECORDS = "TFRecords"
    IDX = "idx files"
    PADDLE = ".bin files"

    @property
    def holds_images(self) -> bool:
        return self in (Kind.IMAGES, Kind.RECORDS, Kind.IDX)


@dataclass(frozen=True)
class Found:
    """The files that hold the samples, and their folder if that is what was asked for.

    `left_out` are the folder's samples in other formats.
    """

    kind: Kind
    files: list[Path]
    folder: Path | None = None
    left_out: Sequence[Path] = ()

    @property
    def is_one_numpy_file(self) -> bool:
        return self.kind is Kind.NUMPY and self.folder is None


class UnreadableError(DataError):
    """The path holds nothing in a format that calib reads."""


def survey(path: Path) -> Found:
    """Look into a file, a folder, or the shards that a pattern such as `validation-*` matches."""
    found = _survey(path)
    note_inputs([*found.files, *found.left_out])
    return found


def _survey(path: Path) -> Found:
    if path.is_dir():
        return _survey_folder(path)
    if path.exists():
        return Found(_kind_of_file(path), [path])
    # Path.glob takes no absolute pattern.
    matches = map(Path, sorted(glob.glob(str(path))))  # noqa: PTH207
    if shards := [match for match in matches if tfrecords.is_shard(match)]:
        return Found(Kind.RECORDS, shards)
    raise UnreadableError(f"There is no file or folder {path}.")


def _kind_of_file(path: Path) -> Kind:
    if (kind := _kind(path)) is Kind.IMAGES:
        raise DataError(f"{path} is a single image. Give the folder that holds the images.")
    if kind is not None:
        return kind
    if path.suffix.lower() in _PICKLES:
        raise UnreadableError(f"{path} is a pickle, which is unsafe to load. Save it as .npz.")
    raise UnreadableError(
        f"Cannot read {path}: expected a .npy or .npz file, TFRecords, MNIST's idx images, "
        "Paddle's val.bin, or a folder of samples."
    )


def _survey_folder(folder: Path) -> Found:
    files = [path for path in find_files(folder) if path.name.lower() not in LABEL_FILES]
    kinds = defaultdict(list)
    for path in files:
        kinds[_kind(path)].append(path)
    kind = max(Kind, key=lambda kind: len(kinds[kind]))
    undecodable = [path for path in kinds[None] if path.suffix.lower() in _UNDECODABLE]
    if not kinds[kind]:
        example = f" It has files such as {(undecodable or files)[0].name}." if files else ""
        raise UnreadableError(
            f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}), NumPy files, TFRecords "
            f"or idx files.{example}"
        )
    others = [path for other in Kind if other is not kind for path in kinds[other]]
    return Found(kind, kinds[kind], folder, undecodable + others)


def _kind(path: Path) -> Kind | None:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return Kind.IMAGES
    if suffix in (".npy", ".npz"):
        return Kind.NUMPY
    if suffix in (".csv", ".json", ".txt", ".xml"):
        return None  # Annotations may be too many to look into.
    if tfrecords.is_shard(path):
        return Kind.RECORDS
    if idx.is_images(path):
        return Kind.IDX
    return Kind.PADDLE if suffix == ".bin" else None
