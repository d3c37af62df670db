"""The files that a sweep's jobs read. Each machine gets a copy of those that it needs."""

import hashlib
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from calib.data import Batch
from calib.data.spool import read_batch, write_batch
from calib.errors import CalibError


@dataclass(frozen=True)
class Shelf:
    """A temporary folder on whichever machine looks at it. A file's name stands for its content."""

    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def folder(self) -> Path:
        return Path(tempfile.gettempdir(), f"calib-sweep-{os.getuid()}-{self.token}")

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def put(self, content: bytes, name: str | None = None) -> str:
        name = name or hashlib.sha256(content).hexdigest()
        with self.writing(name) as path:
            path.write_bytes(content)
        return name

    def read_batch(self, name: str) -> Batch:
        with (self.folder / name).open("rb") as file:
            return read_batch(file)

    def put_batch(self, batch: Batch) -> str:
        write_batch(content := io.BytesIO(), batch)
        return self.put(content.getvalue())

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A path to write to. Other workers see it, and files beside it, only once complete."""
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                yield Path(scratch, name)
                for path in Path(scratch).iterdir():
                    path.replace(self.folder / path.name)
        except OSError as error:
            raise CalibError(
                f"cannot keep the sweep's files in {self.folder.parent}: "
                f"{error.strerror or error}. TMPDIR chooses the disk."
            ) from error

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
