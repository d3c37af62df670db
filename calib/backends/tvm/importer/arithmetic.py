"""Evaluating the arithmetic that a graph does on its own shapes, with symbolic sizes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.backends.tvm.importer.facts import Facts
from calib.backends.tvm.sizes import Free, Size

Evaluate = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_WHOLE = (ir.DataType.INT64, ir.DataType.INT32)
_MOST_ELEMENTS = 64  # A larger tensor is data, and no shape.
_FIRST_CODE = 2**31 - 2**20  # No real size comes near it.
# Operators that only move elements, each with the inputs that they come from.
_MOVES = {
    "Concat": slice(None),
    "Where": slice(1, None),
    **dict.fromkeys(("Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"), slice(1)),
    **dict.fromkeys(("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"), slice(1)),
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul"}
_COMPARISONS = {
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def is_free(array: np.ndarray) -> bool:
    return array.dtype == object and any(isinstance(x, Free) for x in array.flat)


def fold_sizes(
    node: ir.Node, arrays: Sequence[np.ndarray], facts: Facts, evaluate: Evaluate
) -> list[np.ndarray] | None:
    """The node's outputs, or `None` if they must be computed at run time."""
    name = node.op_type
    if any(x.size > _MOST_ELEMENTS or x.dtype.kind not in "Oib" for x in arrays):
        return None
    if name in _MOVES:
        return _move(node, arrays, evaluate)
    if name == "Cast" and node.attributes.get_int("to") in _WHOLE:
        return [arrays[0]]
    if name in _REDUCTIONS and arrays[0].ndim == 1:
        combine = _elementwise(_REDUCTIONS[name], facts)
        assert combine is not None
        total = np.array([functools.reduce(combine, arrays[0].tolist())], object)
        return [total if node.attributes.get_int("keepdims", 1) else total.reshape(())]
    if (function := _elementwise(name, facts)) is None:
        return None
    each = np.frompyfunc(function, len(arrays), 1)
    result = np.asarray(each(*(x.astype(object) for x in arrays)), object)
    return None if any(x is None for x in result.flat) else [result]


def _move(node: ir.Node, arrays: Sequence[np.ndarray], run: Evaluate) -> list[np.ndarray] | None:
    """Evaluate a node that only moves elements, with placeholder integers for symbolic sizes."""
    moved = range(len(arrays))[_MOVES[node.op_type]]
    if any(is_free(x) for index, x in enumerate(arrays) if index not in moved):
        return None
    free = dict.fromkeys(x for array in arrays for x in array.flat if isinstance(x, Free))
    codes = {size: _FIRST_CODE + index for index, size in enumerate(free)}
    coded = [_translated(x, codes).astype(np.int64) if is_free(x) else x for x in arrays]
    return [_translated(x, {code: size for size, code in codes.items()}) for x in run(coded)]


def _translated(array: np.ndarray, table: dict[Any, Any]) -> np.ndarray:
    return np.array([table.get(x, x) for x in array.ravel().tolist()], object).reshape(array.shape)


def _elementwise(name: str, facts: Facts) -> Callable[..., Any] | None:
    """The operator as a function of sizes, which gives `None` if the answer depends on them."""

    def equal(a: Size, b: Size) -> bool | None:
        low, high = facts.bounds(a - b)
        return low == high == 0 if low == high or low > 0 or high < 0 else None

    def compare(a: Size, b: Size) -> bool | None:
        least, most = (_COMPARISONS[name](bound, 0) for bound in facts.bounds(a - b))
        return least if least == most else None

    def divide(a: Size, b: Size) -> Size | None:
        """ONNX rounds towards zero."""
        if facts.usual(b) <= 0:
            return None
        facts.require(b - 1)
        return -(-a // b) if facts.is_negative(a) else a // b

    def remainder(a: Size, b: Size) -> Size | None:
        return None if divide(a, b) is None or facts.is_negative(a) else a % b

    functions: dict[str, Callable[..., Any]] = {
        "Abs": lambda a: -a if facts.is_negative(a) else a,
        "Add": operator.add,
        "Div": divide,
        "Equal": equal,
        "Max": lambda *sizes: functools.reduce(facts.larger, sizes),
        "Min": lambda *sizes: functools.reduce(facts.smaller, sizes),
        "Mod": remainder,
        "Mul": operator.mul,
        "Neg": operator.neg,
        "Sub": operator.sub,
        **dict.fromkeys(_COMPARISONS, compare),
    }
    return functions.get(name)
