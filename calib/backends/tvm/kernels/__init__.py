"""Convolution and dense kernels, written as TIR that is already tiled, vectorised and threaded."""

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels.choice import build_chosen
from calib.backends.tvm.kernels.dense import Dense, build_dense
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.work import counting, layer_work

__all__ = ["Kernel", "Layer", "build_kernel"]


def build_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    """The layer's PrimFunc, which holds no weight or scale, and the constants that do."""
    if isinstance(layer, Dense):
        return counting(build_dense(layer, cpu), layer_work(layer, "short int8"))
    return counting(build_chosen(layer, cpu), layer_work(layer))
