"""ImageNet TFRecords, read without TensorFlow."""

import mmap
import re
import struct
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np

from calib import progress
from calib.data.sources.images import example
from calib.data.sources.images.collection import MAX_FILE_BYTES, Images
from calib.data.sources.unpacking import is_gzipped, opened, unpack
from calib.errors import DataError

_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that length.
_FOOTER_BYTES = 4  # The checksum of its contents.
_SHARD_NAME = re.compile(r"(\.tfrec(ords?)?|-\d+-of-\d+)(\.gz)?$", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)", re.IGNORECASE)
_IMAGE_KEYS = ("image/encoded", "image")
_IMAGENET_LABEL = "image/class/label"


class _Record(NamedTuple):
    shard: Path
    number: int
    contents: example.Span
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

    def image(self, record: _Record) -> bytes:
        """The encoded image, from a record whose checksum holds."""
        start, end = record.contents
        if end - start > MAX_FILE_BYTES:
            raise DataError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        with self.plain(record.shard).open("rb") as file:
            file.seek(start)
            contents, checksum = file.read(end - start), file.read(_FOOTER_BYTES)
        if int.from_bytes(checksum, "little") != _masked_crc32c(contents):
            raise DataError("the record is damaged: its checksum does not match.")
        return contents[record.image[0] - start : record.image[1] - start]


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
        return shards.image(records[row])

    def name(row: int) -> str:
        return f"in record {records[row].number} of {records[row].shard}"

    images = Images(len(records), fetch, name, _labels(records))
    return images.shifted(
        _customary_offset(records, shards) if label_offset is None else label_offset
    )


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


def _customary_offset(records: list[_Record], shards: _Shards) -> int:
    """ImageNet's records keep 0 for a background class that no image has.

    One record can show that these count from 0, and so decide every label: it must be whole.
    """
    telling = next((each for each in records if not each.counts_from_one or each.label == 0), None)
    if telling is None:
        return -1
    if any(each.counts_from_one for each in records):
        try:
            shards.image(telling)
        except DataError as error:
            raise DataError(
                f"Cannot read record {telling.number} of {telling.shard}: {error}"
            ) from None
    return 0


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
                raise DataError(
                    f"Record {number} of {shard} is damaged, or no tf.train.Example."
                ) from error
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
    return _Record(shard, number, span, image, label, _IMAGENET_LABEL in features)


def _length(header: bytes) -> int | None:
    """The length that a record's header gives, if its checksum holds."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _masked_crc32c(header[:8]) else None


def _masked_crc32c(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
