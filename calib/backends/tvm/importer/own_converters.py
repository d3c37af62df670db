"""Converters for calib's checks, and for the nodes that no rewrite makes TVM get right.

Indices have been checked and made non-negative by now. TVM's own converters would do the latter
again, through a call into Python at every run.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from onnx.helper import tensor_dtype_to_np_dtype
from tvm import relax, tirx, topi

from calib.backends.rewrites.guards import REFUSE_NAN
from calib.backends.tvm.expressions import constant, dtype_of, shape_of
from calib.backends.tvm.importer.counting import call_check, call_plain, nonzero
from calib.backends.tvm.importer.recurrent import STEPS, convert_steps
from calib.backends.tvm.kernels.nan import build_nan_check
from calib.backends.tvm.kernels.suppression import build_suppression
from calib.backends.tvm.passes.folding import as_array

Inputs = Sequence[relax.Expr]  # An omitted input is `None`.
Attributes = Mapping[str, Any]
# It may give `None`, to leave the node to TVM's converter.
Converter = Callable[[relax.BlockBuilder, Inputs, Attributes], relax.Expr | None]


def _refuse_nan(builder: relax.BlockBuilder, inputs: Inputs, attributes: Attributes) -> relax.Expr:
    x = inputs[0]
    kernel = build_nan_check(shape_of(x), str(x.ty.dtype), attributes["message"].decode())
    return call_check(builder, kernel, "refuse_nan", x)


def _suppress(builder: relax.BlockBuilder, inputs: Inputs, attributes: Attributes) -> relax.Expr:
    """Call our own NMS.

    TVM's pads its result, needs constant thresholds, and drops negative scores.
    """
    op, defaults = relax.op, (np.int64(0), np.float32(0), np.float32(np.nan))
    limits = [
        constant(np.array([default])) if inputs[index] is None else op.reshape(inputs[index], [1])
        for index, default in enumerate(defaults, start=2)
    ]
    kernel = build_suppression(is_centred=bool(attributes.get("center_point_box")))
    samples, classes, count = inputs[1].ty.shape.values
    most, room = None if inputs[2] is None else as_array(inputs[2]), count
    if most is not None and isinstance(count, tirx.IntImm):
        room = int(most.clip(1, max(int(count), 1)).item())
    tables = [relax.TensorType(shape, "int64") for shape in ([samples, classes, room], [count])]
    call = call_plain(builder, kernel, "suppress", [*inputs[:2], *limits], tables)
    kept = builder.emit(relax.TupleGetItem(builder.emit(call), 0))
    is_filled = builder.emit(op.greater_equal(kept, constant(np.array(0, np.int64))))
    places = builder.emit(op.permute_dims(nonzero(builder, is_filled)))
    boxes = op.expand_dims(op.gather_nd(kept, places), 1)
    return op.where(constant(np.array([True, True, False])), places, boxes)


def _extreme(reduce: Callable[..., relax.Expr]) -> Converter:
    """A converter for ReduceMax or ReduceMin that keeps infinities.

    TVM starts from the last finite number. Doubled, that becomes the infinity that it should be.
    """

    def convert(builder: relax.BlockBuilder, inputs: Inputs, attributes: Attributes) -> relax.Expr:
        x, given = inputs[0], inputs[1]
        axes = attributes.get("axes") if given is None else given.value.numpy().tolist()
        keeps_axes = bool(attributes.get("keepdims", 1))
        if not str(x.ty.dtype).startswith("float"):
            return reduce(x, axes, keeps_axes)
        half, two = (relax.const(factor, x.ty.dtype) for factor in (0.5, 2))
        return relax.op.multiply(reduce(relax.op.multiply(x, half), axes, keeps_axes), two)

    return convert


def _in_pairs(combine: Callable[..., relax.Expr]) -> Converter:
    """A converter that combines inputs pairwise. TVM's stacks them, which loses infinities."""
    return lambda builder, inputs, attributes: functools.reduce(combine, inputs)


def _flatten(builder: relax.BlockBuilder, inputs: Inputs, attributes: Attributes) -> relax.Expr:
    """Flatten as a reshape. TVM's passes a NumPy scalar, which from NumPy 2.6 it misreads."""
    sizes, axis = list(inputs[0].ty.shape.values), attributes.get("axis", 1)
    return relax.op.reshape(inputs[0], [math.prod(sizes[:axis]), math.prod(sizes[axis:])])


def _clip(builder: relax.BlockBuilder, inputs: Inputs, attributes: Attributes) -> relax.Expr | None:
    """Clip as `R.clip`. TVM's converter writes loops, in which no pass could recognise it."""
    bounds = [-math.inf, math.inf]
    for side, given in enumerate((inputs[1], inputs[2])):
        if given is not None:
            is_known = isinstance(given, tvm.ir.GenericConst)
            bounds[side] = given.value.numpy().item() if is_known else math.nan
    is_usual = dtype_of(inputs[0]) == "float32" and attributes.keys() == {"tvm_custom"}
    return relax.op.clip(inputs[0], *bounds) if is_usual and bounds[0] <= bounds[1] else None


def _gemm(builder: relax.BlockBuilder, inputs: Inputs, attributes: Attributes) -> relax.Expr:
    """Gemm with `alpha` applied last.

    On the input, it would hide the `dequantize` from the product.
    """

    def transposed(x: relax.Expr, flag: str) -> relax.Expr:
        return relax.op.permute_dims(x, [1, 0]) if attributes.get(flag) else x

    def scaled(x: relax.Expr, name: str) -> relax.Expr:
        factor = attributes.get(name, 1)
        return x if factor == 1 else relax.op.multiply(x, relax.const(factor, inputs[0].ty.dtype))

    product = relax.op.matmul(transposed(inputs[0], "transA"), transposed(inputs[1], "transB"))
    product = scaled(product, "alpha")
    return product if inputs[2] is None else relax.op.add(product, scaled(inputs[2], "beta"))


def _reinterpret(builder: relax.BlockBuilder, inputs: Inputs, attributes: Attributes) -> relax.Expr:
    dtype = tensor_dtype_to_np_dtype(attributes["to"])
    return builder.call_te(topi.reinterpret, inputs[0], dtype.name)


def _reduction(attributes: Attributes) -> str:
    return attributes.get("reduction", b"none").decode().replace("none", "update")


OWN_CONVERTERS: dict[str, Converter] = {
    "BitCast": _reinterpret,
    "Clip": _clip,
    "Flatten": _flatten,
    # Nothing is left to clip, but in its default mode TVM prints a warning.
    "Gather": lambda _, x, given: relax.op.take(*x, given.get("axis", 0), mode="clip"),
    "GatherElements": lambda _, x, given: relax.op.gather_elements(*x, given.get("axis", 0)),
    "GatherND": lambda _, x, given: relax.op.gather_nd(*x, given.get("batch_dims", 0)),
    "Gemm": _gemm,
    "Max": _in_pairs(relax.op.maximum),
    "Min": _in_pairs(relax.op.minimum),
    "NonMaxSuppression": _suppress,
    "NonZero": lambda builder, x, given: nonzero(builder, x[0]),
    "ReduceMax": _extreme(relax.op.max),
    "ReduceMin": _extreme(relax.op.min),
    "ScatterND": lambda _, x, given: relax.op.scatter_nd(*x, _reduction(given)),
    REFUSE_NAN: _refuse_nan,
    STEPS: convert_steps,
}
