"""Current TVM (Relax), with calib's own integer and float kernels for CPUs."""

from calib.backends.tvm.backend import TvmBackend

__all__ = ["TvmBackend"]
