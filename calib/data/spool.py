"""Batches kept in a temporary file, to be read any number of times."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

import numpy as np

from calib.data.batch import Batch
from calib.data.packing import pack, unpack
from calib.errors import DataError, OptionError

GIB = 2**30
# Data of unknown length may be endless. Tiny batches would take hours to reach a cap in bytes.
UNBOUNDED_MAX_BYTES = 4 * GIB
UNBOUNDED_MAX_BATCHES = 100_000
_ADVICE = (
    "Bound the samples with `limit`, or allow more with CALIB_SPOOL_GB; TMPDIR chooses the disk."
)


class Spool:
    """The file has no name, so the system reclaims it even if the process is killed."""

    def __init__(self, *, bounded: bool) -> None:
        """`bounded` says that the data is known to end."""
        self._max_bytes, self._max_batches = _caps(bounded)
        self._file = tempfile.TemporaryFile(prefix="calib-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._batches = 0

    def append(self, batch: Batch) -> None:
        size = self._file.seek(0, os.SEEK_END) + sum(array.nbytes for array in batch.inputs)
        if size > self._max_bytes or self._batches == self._max_batches:
            raise DataError(
                f"The data had not ended at the spool's cap, after {self._batches} batches and "
                f"{size / GIB:.3g} GiB. Is the loader endless? {_ADVICE}"
            )
        try:
            write_batch(self._file, batch)
        except OSError as error:
            raise DataError(
                f"Cannot spool the data in {tempfile.gettempdir()}: {error}. {_ADVICE}"
            ) from error
        self._batches += 1

    def __iter__(self) -> Iterator[Batch]:
        position = 0
        for _ in range(self._batches):
            with self._lock:
                self._file.seek(position)
                batch = read_batch(self._file)
                position = self._file.tell()
            yield batch

    def close(self) -> None:
        self._file.close()


def write_batch(file: IO[bytes], batch: Batch) -> None:
    """Equal batches give equal bytes."""
    labels = _label_arrays(batch)
    is_packed = batch.labels is not None and batch.labels.dtype.hasobject
    header = np.array([batch.samples, len(batch.inputs), len(labels), is_packed])
    for array in (header, *batch.inputs, *labels):
        np.save(file, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)


def read_batch(file: IO[bytes]) -> Batch:
    samples, *counts, is_packed = np.load(file).tolist()
    inputs, labels = ([np.load(file) for _ in range(count)] for count in counts)
    return Batch(inputs, unpack(labels) if is_packed else next(iter(labels), None), samples)


def _label_arrays(batch: Batch) -> list[np.ndarray]:
    if batch.labels is None:
        return []
    return pack(batch.labels) if batch.labels.dtype.hasobject else [batch.labels]


def _caps(bounded: bool) -> tuple[float, int | None]:
    """The most bytes and the most batches to keep."""
    if setting := os.environ.get("CALIB_SPOOL_GB"):
        try:
            return float(setting) * GIB, None
        except ValueError:
            raise OptionError(f"CALIB_SPOOL_GB must be a number, not {setting!r}.") from None
    room = 0.8 * shutil.disk_usage(tempfile.gettempdir()).free
    return (room, None) if bounded else (min(room, UNBOUNDED_MAX_BYTES), UNBOUNDED_MAX_BATCHES)
