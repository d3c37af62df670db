"""Giving memory back, so that later work does not start on top of what earlier work left."""

import ctypes
import gc
import sys

_WORTHWHILE = 2**22  # In bytes of weights. A smaller model leaves too little to spend time on.


def free_graphs(weight_bytes: int) -> None:
    """Free the graphs of a model that nothing uses any more.

    Nodes and values refer to each other, so a graph and its weights wait for the garbage collector,
    which counts objects and not bytes.
    """
    if weight_bytes >= _WORTHWHILE:
        gc.collect()
        return_pages(weight_bytes)


def return_pages(weight_bytes: int) -> None:
    """Hand freed memory to the system. glibc keeps it for small blocks, which tensors are not."""
    if weight_bytes >= _WORTHWHILE and sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)  # Other C libraries lack it.
