"""The common forms of Resize in one loop, from tables of which inputs each output weighs.

TVM's own takes the ratio of the sizes for the scale, which is wrong once a size was rounded down.
The general rewrite in `rewrites/resize.py` stores the result of each axis, so it gets the rest.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax, te, tirx

from calib.backends.rewrites import attribute, differs, known
from calib.backends.rewrites.indexing import lengths
from calib.backends.rewrites.values import array_of, operand
from calib.backends.tvm.expressions import constant, shape_of
from calib.backends.tvm.importer.free_resize import TIE, free_tables, scaled

_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda position: np.floor(position + 0.5 + TIE),
    "round_prefer_floor": lambda position: np.ceil(position - 0.5 - TIE),
}


def is_common_resize(node: ir.Node) -> bool:
    """Whether the node `is_common_kind`, with fixed input and output sizes."""
    x, factors = operand(node), [each for each in node.inputs[2:] if each is not None]
    is_fixed = x.shape is not None and x.shape.is_static()
    return is_fixed and all(array_of(x) is not None for x in factors) and is_common_kind(node)


def is_common_kind(node: ir.Node) -> bool:
    """Whether the Resize is plain nearest or linear interpolation in float32."""
    return (
        operand(node).dtype == ir.DataType.FLOAT
        and attribute(node, "mode", "nearest") in ("nearest", "linear")
        and attribute(node, "coordinate_transformation_mode", "half_pixel") in _COORDINATES
        and not differs(antialias=0, exclude_outside=0, keep_aspect_ratio_policy="stretch")(node)
    )


def suits_relax(node: ir.Node) -> bool:
    """Whether it upsamples an image by whole factors, which Relax's own Resize gets right.

    A model's result is row-major, and Relax's own is fast only with the channels last.
    """
    if node.outputs[0].is_graph_output():
        return False
    shape, scales, sizes = lengths(operand(node)), known(node, 2), known(node, 3)
    if "axes" in node.attributes or len(shape) != 4 or (scales is not None and sizes is not None):
        return False
    factors = scales if sizes is None else sizes / shape
    return bool(np.all(factors[:2] == 1) and not np.any(factors % 1))


def emit_resize(
    builder: relax.BlockBuilder, node: ir.Node, x: relax.Expr, scales: Any, sizes: Any
) -> relax.Expr:
    """Emit a Resize that `is_common_kind`, given the arrays of its last two inputs."""
    shape = shape_of(x)
    axes = enumerate(node.attributes.get_ints("axes", range(len(shape))))
    for index, axis in reversed(list(axes)):  # The last is then a blend of whole rows.
        length = shape[axis]
        if sizes is not None and sizes.size:
            size, scale = sizes.tolist()[index], None
        elif isinstance(length, int):
            size, scale = int(scales[index] * np.float32(length)), float(scales[index])
        else:
            size, scale = scaled(length, float(scales[index])), float(scales[index])
        if size != length or scale not in (None, 1):
            is_fixed = isinstance(length, int) and isinstance(size, int)
            if is_fixed:
                tables = _tables(node, length, size, scale)
            else:
                tables = free_tables(builder, node, length, size, scale)
            x = builder.emit_te(resample, x, axis % len(shape), *tables)
    return x


def _tables(node: ir.Node, length: int, size: int, scale: float | None) -> list[relax.Expr]:
    """The inputs that each output reads and, unless it takes the nearest, their weights."""
    ratio = np.float32(size) / np.float32(length) if scale is None else np.float32(scale)
    positions, text = _positions(node, length, size, ratio), node.attributes.get_string
    if text("mode", "nearest") == "nearest":
        taps, weights = _ROUNDINGS[text("nearest_mode", "round_prefer_floor")](positions)[None], []
    else:
        taps = np.floor(positions) + np.arange(2)[:, None]
        weights = [constant((1 - np.abs(taps - positions)).astype(np.float32))]
    return [constant(taps.clip(0, length - 1).astype(np.int32)), *weights]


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
    return (outputs + 0.5) / scale - 0.5
