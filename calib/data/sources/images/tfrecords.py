"""ImageNet TFRecords, read without TensorFlow."""

import mmap
import re
import struct
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calib import progress
from calib.data.sources.images import example
from calib.data.sources.images.collection import Images
from calib.data.sources.unpacking import is_gzipped, opened, unpack
from calib.errors import CalibWarning, DataError

_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_FOOTER_BYTES = 4
_SHARD_NAME = re.compile(r"(\.tfrec(ords?)?|-\d+-of-\d+)(\.gz)?$", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)", re.IGNORECASE)
_IMAGE_KEYS = ("image/encoded", "image")
_IMAGENET_LABEL = "image/class/label"


class _Record(NamedTuple):
    shard: Path
    number: int
    image: example.Span
    label: int | None
    counts_from_one: bool


class _Shards:
    """Shards by their own path, with the gzipped ones unpacked for as long as this lives."""

    def __init__(self) -> None:
        self._unpacked: dict[Path, Path] = {}

    def plain(self, shard: Path) -> Path:
        return self._unpacked.get(shard, shard)

    def add(self, shard: Path) -> Path:
        if is_gzipped(shard):
            with tempfile.NamedTemporaryFile(prefix="calib-", delete=False) as file:
                self._unpacked[shard] = Path(file.name)
                weakref.finalize(self, Path(file.name).unlink, missing_ok=True)
                unpack(shard, file)
        return self.plain(shard)


def is_shard(path: Path) -> bool:
    if not path.is_file():
        return False
    if _SHARD_NAME.search(path.name):
        return True
    try:
        with opened(path) as file:
            return _length(file.read(_HEADER.size)) is not None
    except DataError:
        return False


def open_shards(paths: list[Path], label_offset: int | None) -> Images:
    _check_one_split(paths)
    shards = _Shards()
    records: list[_Record] = []
    with progress.task("Indexing TFRecords", total=len(paths)) as task:
        for path in paths:
            try:
                records += _index(path, shards.add(path))
            except OSError as error:
                raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
            task.advance()
    if not records:
        raise DataError(f"{paths[0]} holds no records.")

    def fetch(row: int) -> bytes:
        start, end = records[row].image
        with shards.plain(records[row].shard).open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def name(row: int) -> str:
        return f"in record {records[row].number} of {records[row].shard}"

    images = Images(len(records), fetch, name, _labels(records))
    return images.shifted(_customary_offset(records) if label_offset is None else label_offset)


def _check_one_split(paths: list[Path]) -> None:
    splits = {found[1].lower(): path for path in paths if (found := _SPLIT.search(path.name))}
    if len(splits) > 1:
        first, second, *_ = splits.values()
        pattern = second.parent / re.sub(r"\d+-of-\d+", "*", second.name)
        raise DataError(
            f"{first} and {second} belong to different splits. Choose one, as in '{pattern}'."
        )


def _labels(records: list[_Record]) -> np.ndarray | None:
    unlabelled = [record for record in records if record.label is None]
    if len(unlabelled) == len(records):
        return None
    if unlabelled:
        record = unlabelled[0]
        raise DataError(f"Record {record.number} of {record.shard} has no label, but others do.")
    return np.array([record.label for record in records], np.int64)


def _customary_offset(records: list[_Record]) -> int:
    """ImageNet's records keep 0 for a background class that no image has."""
    if not all(record.counts_from_one for record in records):
        return 0
    if zero := next((record for record in records if record.label == 0), None):
        warnings.warn(
            f"Record {zero.number} of {zero.shard} has the label 0, so labels are used as they "
            "are, though ImageNet's count from 1. Set the label offset to 0 to confirm this.",
            CalibWarning,
            stacklevel=2,
        )
        return 0
    return -1


def _index(shard: Path, plain: Path) -> Iterator[_Record]:
    if not (size := plain.stat().st_size):
        return
    with plain.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
        position, number = 0, 1
        while position < size:
            start = position + _HEADER.size
            length = _length(buffer[position:start])
            if length is None or start + length + _FOOTER_BYTES > size:
                raise DataError(f"{shard} is cut off or damaged at record {number}.")
            try:
                yield _parse(buffer, (start, start + length), shard, number)
            except (ValueError, IndexError) as error:
                raise DataError(f"Record {number} of {shard} is no tf.train.Example.") from error
            position, number = start + length + _FOOTER_BYTES, number + 1


def _parse(buffer: mmap.mmap, span: example.Span, shard: Path, number: int) -> _Record:
    features = example.features(buffer, span)
    encoded = (example.first_bytes(buffer, features[key]) for key in _IMAGE_KEYS if key in features)
    if (image := next(filter(None, encoded), None)) is None:
        raise DataError(
            f"Record {number} of {shard} has no encoded image under {' or '.join(_IMAGE_KEYS)}; "
            f"its features are {sorted(features)}. Parse it with tf.data, and pass that dataset."
        )
    stored = features.get(_IMAGENET_LABEL) or features.get("label")
    labels = example.integers(buffer, stored) if stored else []
    # Test splits are labelled -1.
    label = labels[0] if len(labels) == 1 and labels[0] >= 0 else None
    return _Record(shard, number, image, label, _IMAGENET_LABEL in features)


def _length(header: bytes) -> int | None:
    """The length that a record's header gives, if its checksum holds."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _masked_crc32c(header[:8]) else None


def _masked_crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
