"""The arithmetic that front ends leave on weights, done in NumPy.

TVM's `FoldConstant` would compile a function for each step, and turn 8-bit weights into floats.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from calib.backends.tvm.expressions import (
    dtype_of,
    operator_of,
    permutation,
    shape_of,
    static_shape,
)

RESHAPES = ("expand_dims", "flatten", "nn.batch_flatten", "reshape", "squeeze")

_TYPES = ("bool", "float32", "int8", "uint8", "int16", "uint16", "int32", "int64")


def along_axis(call: relax.Call, parameter: np.ndarray) -> np.ndarray:
    """The scales or zero-points of a `quantize` or `dequantize`, ready to broadcast."""
    extents = [1] * call.ty.ndim
    if parameter.size > 1:
        extents[call.attrs.axis] = parameter.size
    return parameter.reshape(extents)


def _quantize(call: relax.Call, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    limits = np.iinfo(str(dtype_of(call)))
    levels = np.rint(x / along_axis(call, scale)) + along_axis(call, zero)
    return levels.clip(limits.min, limits.max)


def _dequantize(call: relax.Call, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    levels = x.astype(np.float32) - along_axis(call, zero).astype(np.float32)
    return levels * along_axis(call, scale)


# Each takes the call, and then its tensors.
_ANY_TYPE: dict[str | None, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, lambda call, x: x.reshape(shape_of(call))),
    "astype": lambda call, x: x,
    "dequantize": _dequantize,
    "permute_dims": lambda call, x: x.transpose(permutation(call)),
    "quantize": _quantize,
    "take": lambda call, x, indices: x.take(indices, call.attrs.axis, mode="clip"),
}
_FLOAT32: dict[str | None, Callable[..., Any]] = {
    "add": np.add,
    "divide": np.divide,
    "multiply": np.multiply,
    "negative": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "subtract": np.subtract,
}


def as_array(expr: relax.Expr) -> np.ndarray | None:
    """A view of a literal tensor."""
    is_literal = isinstance(expr, tvm.ir.GenericConst) and dtype_of(expr) in _TYPES
    return np.from_dlpack(expr.value) if is_literal else None


def can_fold(value: relax.Expr) -> bool:
    """Whether `fold` can compute it, given constant tensors."""
    operator = operator_of(value)
    if operator == "take" and (value.attrs.mode != "clip" or dtype_of(value.args[1]) is None):
        return False
    types = _TYPES if operator in _ANY_TYPE else ("float32",) if operator in _FLOAT32 else ()
    shape = static_shape(value) if types and dtype_of(value) in types else None
    return shape is not None and 0 not in shape


def fold(call: relax.Call, arrays: Sequence[np.ndarray]) -> np.ndarray:
    name = operator_of(call)
    with np.errstate(all="ignore"):
        result = _ANY_TYPE[name](call, *arrays) if name in _ANY_TYPE else _FLOAT32[name](*arrays)
        return np.asarray(result, dtype_of(call))
