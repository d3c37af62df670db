"""A strict stand-in for TensorRT and CUDA, for what only a GPU can run.

It keeps their documented contracts, traps included, and computes on ONNX Runtime. It says nothing
about TensorRT's kernels, fusions or speed. Misuse that would crash the real thing, or silently
give wrong numbers, fails the test when `installed` ends.
"""

import gc
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.backends.tensorrt.double.api import tensorrt_module
from tests.backends.tensorrt.double.cuda import Gpu

VERSIONS = ("8.6.1", "10.16.1.11", "11.1.0.106")


@contextmanager
def installed(version="10.16.1.11", *, gpus=1):
    """Make this TensorRT and a GPU importable, in this process. Gives the record of their use."""
    seen = SimpleNamespace(
        gpu=Gpu(gpus),
        builds=[],  # Each has `flags`, `model`, `scales` and `batches`.
        swallowed=[],  # Exceptions that left a callback.
        failing=set(),  # Add a method's name to make it report failure.
    )
    seen.trt = tensorrt_module(version, seen)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", seen.trt)
        patch.setitem(sys.modules, "cuda.bindings.runtime", seen.gpu)
        patch.setitem(sys.modules, "cuda.bindings.utils", seen.gpu)
        yield seen
        if seen.gpu.held:
            gc.collect()
    assert not seen.gpu.violations
    assert not seen.gpu.held, "GPU resources were leaked"
