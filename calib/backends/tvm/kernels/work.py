"""How many multiply-adds a kernel must do, which sets its roofline in a profile."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.layer import Kernel, Layer

# Each has a peak of its own. "short int8" adds several products in 16 bits before it widens them,
# which is faster on AVX2, and elsewhere the same as "int8".
Product = Literal["int8", "short int8", "int16", "float32"]
# For each element of the result, so that the count holds at any size. Padding is not work.
Work = Mapping[Product, float]

_WORK = "calib.work"  # The attribute of a kernel's PrimFunc.


def counting(kernel: Kernel, work: Work) -> Kernel:
    """The kernel with its work recorded, unless its algorithm has recorded a count of its own."""
    if _WORK in kernel.function.attrs:
        return kernel
    return kernel._replace(function=kernel.function.with_attr(_WORK, json.dumps(work)))


def work_of(function: Any) -> Work:
    """What `counting` recorded. A kernel with no record is bound by memory alone."""
    return json.loads(str(function.attrs.get(_WORK, "{}")))


def layer_work(layer: Layer, bytewise: Product = "int8") -> Work:
    """One product for each weight of a filter. With 8-bit inputs, they are of type `bytewise`."""
    products: dict[str, Product] = {"uint8": bytewise, "int16": "int16", "float32": "float32"}
    return {products[element_type(layer.input_grid)]: layer.weights[0].size}
