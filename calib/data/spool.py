"""Batches kept in a temporary file, to be read any number of times."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

import numpy as np

from calib.data.batch import Batch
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
        size = self._file.seek(0, os.SEEK_END) + sum(array.nbytes for array in _arrays(batch))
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
    header = np.array([batch.samples, len(batch.inputs), batch.labels is not None])
    for array in (header, *_arrays(batch)):
        np.save(file, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)


def read_batch(file: IO[bytes]) -> Batch:
    samples, inputs, labelled = np.load(file).tolist()
    arrays = [np.load(file) for _ in range(inputs + labelled)]
    return Batch(arrays[:inputs], arrays[-1] if labelled else None, samples)


def _arrays(batch: Batch) -> list[np.ndarray]:
    return [*batch.inputs] if batch.labels is None else [*batch.inputs, batch.labels]


def _caps(bounded: bool) -> tuple[float, int | None]:
    """The most bytes and the most batches to keep."""
    if setting := os.environ.get("CALIB_SPOOL_GB"):
        try:
            return float(setting) * GIB, None
        except ValueError:
            raise OptionError(f"CALIB_SPOOL_GB must be a number, not {setting!r}.") from None
    room = 0.8 * shutil.disk_usage(tempfile.gettempdir()).free
    return (room, None) if bounded else (min(room, UNBOUNDED_MAX_BYTES), UNBOUNDED_MAX_BATCHES)
