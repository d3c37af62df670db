"""Finished trials on disk, one file each, so that a killed sweep loses only those under way."""

import hashlib
import json
import os
from pathlib import Path

from calib.errors import CalibError
from calib.files import PathLike
from calib.sweeps.results import SweepResults
from calib.sweeps.summary import Record, ran


class Store:
    """A trial's file is named by a digest of its settings. Without a folder, nothing is kept."""

    def __init__(self, folder: PathLike | None) -> None:
        self._folder = None if folder is None else Path(folder)
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = "it is a file" if self._folder.is_file() else error.strerror
            raise CalibError(f"cannot store trials in {folder}: {cause}") from error
        if not os.access(self._folder, os.W_OK):
            raise CalibError(f"cannot store trials in {folder}: it is read-only")

    def find(self, settings: Record) -> Record | None:
        """The stored record of a trial that ran.

        A failed or damaged one gives `None`, to run again.
        """
        if self._folder is None:
            return None
        try:
            [record] = SweepResults.load(self._folder / _name(settings)).records
        except (CalibError, ValueError):
            return None
        return record if ran(record) else None

    def add(self, settings: Record, record: Record) -> None:
        if self._folder is not None:
            SweepResults([record]).save(self._folder / _name(settings))


def _name(settings: Record) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    return f"{digest.hexdigest()[:32]}.json"
