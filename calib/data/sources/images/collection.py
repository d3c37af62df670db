"""Images that can be fetched by position, wherever they are stored."""

import io
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from calib.data.annotations import Annotate, with_offset
from calib.data.pixels import MAX_PIXELS, check_size
from calib.data.preprocess import Preprocess
from calib.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

# The contents decide the format, not the name. Pillow has others, one of which runs a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
MAX_FILE_BYTES = 2**30
# What Pillow's decoders raise for a damaged file.
DECODING_FAULTS = (DataError, OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)


@dataclass(frozen=True, eq=False)
class Images:
    """A numbered set of images.

    Attributes:
        fetch: The encoded image at a position, or its 8-bit pixels. Any thread may call it.
        name: What to call the image at a position in a message.
        preprocess: What suits these images when the user says nothing.
        files: The file of each image, where each has its own.
        annotate: In place of `labels`, reads the boxes or the mask of the image at a position.
    """

    count: int
    fetch: Callable[[int], bytes | np.ndarray]
    name: Callable[[int], str]
    labels: np.ndarray | None
    preprocess: Preprocess = field(default_factory=Preprocess)
    files: Sequence[Path] = ()
    annotate: Annotate | None = None

    @staticmethod
    def of_files(files: list[Path], labels: np.ndarray | None) -> "Images":
        return Images(
            len(files),
            lambda row: read_file(files[row]),
            lambda row: str(files[row]),
            labels,
            files=files,
        )

    def shifted(self, offset: int) -> "Images":
        if self.annotate and offset:
            return replace(self, annotate=with_offset(self.annotate, offset))
        if self.labels is None or not offset:
            return self
        if (lowest := self.labels.min()) + offset < 0:
            raise DataError(f"A label offset of {offset} would make the label {lowest} negative.")
        return replace(self, labels=self.labels + offset)


def open_image(stored: bytes | np.ndarray) -> "Image":
    """An image of which only the header has been read, and whose size is within the limit."""
    from PIL import Image

    if isinstance(stored, np.ndarray):
        return Image.fromarray(stored)
    Image.init()
    try:
        image = Image.open(io.BytesIO(stored), formats=[f for f in _FORMATS if f in Image.OPEN])
    except Image.UnidentifiedImageError:
        raise DataError("it is in no known image format." if stored else "it is empty.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DataError(f"it has too many pixels; the limit is {MAX_PIXELS:,}.") from None
    check_size((image.height, image.width))
    return image


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise DataError("it is not a file, or is a link to a missing one.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    return path.read_bytes()
