"""The software that a comparison ran on."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from importlib import metadata

import numpy as np

from calib.interface.base import Backend


def versions(backends: Iterable[Backend], *, torch: bool) -> dict[str, str]:
    from calib import __version__

    found = {"calib": __version__, "Python": platform.python_version(), "numpy": np.__version__}
    if torch:
        found["torch"] = metadata.version("torch")
    for backend in {type(each): each for each in backends}.values():
        found.update(backend.versions())
    return found
