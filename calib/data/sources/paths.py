"""Files and folders: which reader takes a path."""

from typing import Any

from calib.data.sources import images, numpy_files
from calib.data.sources.base import Request, Source, is_path

__all__ = ["is_path", "open_path"]


def open_path(data: Any, request: Request) -> Source:
    if images.is_folder(data):
        return images.open_folder(data, request)
    return numpy_files.open_file(data, request)
