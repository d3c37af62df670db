"""Resize, one axis at a time, from tables of which inputs each output weighs.

TVM's own takes the ratio of the sizes for the scale, which is wrong once a size was rounded down.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from tvm import te, tirx

from calib.backends.tvm.graph.tensors import Tensor, constant

_TIE = 1e-6  # A position this near to a half is one, but for float32 rounding.
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda position: np.floor(position + 0.5 + _TIE),
    "round_prefer_floor": lambda position: np.ceil(position - 0.5 - _TIE),
}


def emit_resize(
    node: ir.Node, x: Tensor, scales: np.ndarray | None, sizes: np.ndarray | None
) -> Tensor | None:
    """The resized tensor, or `None` for the forms that are left to TVM."""
    attributes = node.attributes
    is_nearest = attributes.get_string("mode", "nearest") == "nearest"
    if (
        attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        or attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch"
        or not (is_nearest or x.grid is not None or x.dtype == "float32")
    ):
        return None
    x.settle()
    data = x.values()
    for index, axis in enumerate(attributes.get_ints("axes", range(x.rank))):
        length = x.shape[axis]
        if sizes is not None and sizes.size:
            size = int(sizes[index])
            scale = np.float32(size) / np.float32(length)
        else:
            assert scales is not None
            scale = scales[index]
            size = int(scale * np.float32(length))
        if scale != 1:
            positions = _positions(node, length, size, scale)
            if is_nearest:
                rounding = _ROUNDINGS[attributes.get_string("nearest_mode", "round_prefer_floor")]
                taps, weights = rounding(positions)[None], []
            else:
                taps, table = _interpolation(node, positions, length, float(scale))
                weights = [constant(table.astype(np.float32))]
            indices = constant(taps.clip(0, length - 1).astype(np.int32))
            data = x.builder.emit_te(resample, data, axis % x.rank, indices, *weights)
    return Tensor.computed(x.builder, data, x.order)


def resample(x: te.Tensor, axis: int, taps: te.Tensor, *weights: te.Tensor) -> te.Tensor:
    count, size = taps.shape

    def element(*index: tirx.Var) -> tirx.Expr:
        def term(tap: int) -> tirx.Expr:
            source = x(*index[:axis], taps[tap, index[axis]], *index[axis + 1 :])
            return source * weights[0][tap, index[axis]] if weights else source

        return functools.reduce(operator.add, map(term, range(int(count))))

    shape = [size if each == axis else length for each, length in enumerate(x.shape)]
    return te.compute(shape, element, name="resample")


def _positions(node: ir.Node, length: int, size: int, scale: np.float32) -> np.ndarray:
    """Where each output lies among the inputs. In float32, so that ties fall as in ONNX Runtime."""
    mode = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    outputs = np.arange(size, dtype=np.float32)
    if mode == "asymmetric" or (size == 1 and mode in ("align_corners", "pytorch_half_pixel")):
        return outputs / scale
    if mode == "align_corners":
        return outputs * (length - 1) / (size - 1)
    covered = np.float32(size) / (scale * np.float32(length))
    offset = length / 2 * (1 - covered) if mode == "half_pixel_symmetric" else 0
    return offset + (outputs + 0.5) / scale - 0.5


def _interpolation(
    node: ir.Node, positions: np.ndarray, length: int, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs around each position and their weights, both as [tap, output]."""
    is_cubic = node.attributes.get_string("mode") == "cubic"
    stretch = max(1 / scale, 1) if node.attributes.get_int("antialias") else 1
    reach = math.ceil((2 if is_cubic else 1) * stretch)
    taps = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - positions) / stretch
    if is_cubic:
        a = node.attributes.get_float("cubic_coeff_a", -0.75)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (distance - 1) * (distance - 2) ** 2
        weights = np.select([distance <= 1, distance < 2], [near, far])
    else:
        weights = np.maximum(1 - distance, 0)
    if node.attributes.get_int("exclude_outside"):
        weights[(taps < 0) | (taps >= length)] = 0
    return taps, weights / weights.sum(axis=0)
