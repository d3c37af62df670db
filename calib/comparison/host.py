"""The machine and the software that a comparison ran on."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from functools import cache
from importlib import metadata

import numpy as np

from calib.cpus import usable_cpus
from calib.interface.base import Backend

# The extensions that decide how fast 8-bit arithmetic is.
_INTEGER_FEATURES = ("avx2", "avx512bw", "avx512vnni", "avxvnni", "amxint8", "asimddp", "i8mm")


@cache
def describe_cpu() -> str:
    from cpuinfo import get_cpu_info

    info = get_cpu_info()
    flags = {flag.replace("_", "") for flag in info.get("flags", [])}
    details = [f"{usable_cpus()} usable", *(name for name in _INTEGER_FEATURES if name in flags)]
    return f"{info.get('brand_raw') or platform.machine()} ({', '.join(details)})"


def versions(backends: Iterable[Backend], *, torch: bool) -> dict[str, str]:
    from calib import __version__

    found = {"calib": __version__, "Python": platform.python_version(), "numpy": np.__version__}
    if torch:
        found["torch"] = metadata.version("torch")
    for backend in {type(each): each for each in backends}.values():
        found.update(backend.versions())
    return found
