"""Giving memory back after a calibration, so that the next does not start on top of it."""

import ctypes
import gc
import sys

_WORTH_COLLECTING = 2**22  # In bytes of weights. Collecting takes a twentieth of a second or more.


def give_back(weight_bytes: int) -> None:
    """Free the graphs that nothing uses any more, and return the freed pages to the system.

    Nodes and values refer to each other, so a graph and its weights wait for the garbage collector,
    which counts objects and not bytes.
    """
    if weight_bytes < _WORTH_COLLECTING:
        return
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):  # Only glibc.
        libc.malloc_trim(0)
