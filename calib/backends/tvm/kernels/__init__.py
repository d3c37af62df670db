"""Convolution and dense kernels, written as TIR that is already tiled, vectorised and threaded."""

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels.dense import Dense, build_dense
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.variants import variants
from calib.backends.tvm.kernels.work import counting, layer_work

__all__ = ["Kernel", "Layer", "build_kernel"]


def build_kernel(layer: Layer, cpu: Cpu, rank: int = 0) -> Kernel:
    """The layer's PrimFunc, which holds no weight or scale, and the constants that do.

    `rank` picks among its `variants`. One that the layer lacks gives the first.
    """
    if isinstance(layer, Dense):
        return counting(build_dense(layer, cpu), layer_work(layer, "short int8"))
    found = variants(layer, cpu)
    built = (variant.build() for variant in (*found[rank : rank + 1], *found))
    return counting(next(filter(None, built)), layer_work(layer))
