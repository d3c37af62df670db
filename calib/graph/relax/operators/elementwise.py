"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from calib.graph.relax.writer import UntranslatableError, Writer, rank

_CAPITALISED = (
    *("abs", "ceil", "floor", "round", "sign", "exp", "log", "sqrt", "erf", "sigmoid", "equal"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "less", "greater", "nn.relu", "nn.selu"),
)
_RENAMED = {
    **{name: name.removeprefix("nn.").capitalize() for name in _CAPITALISED},
    "negative": "Neg",
    "subtract": "Sub",
    "divide": "Div",
    "power": "Pow",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    "nn.leakyrelu": "LeakyRelu",
    "nn.softmax": "Softmax",
    "nn.log_softmax": "LogSoftmax",
}
_BOOL = ir.DataType.BOOL


def _renamed(op_type: str) -> Callable[..., ir.Value]:
    return lambda write, *operands, **attributes: write.node(op_type, *operands, **attributes)


def _commutative(op_type: str, for_booleans: str) -> Callable[..., ir.Value]:
    def convert(write: Writer, *operands: Any) -> ir.Value:
        # Rules that look for a bias or a factor expect the constant second.
        a, b = sorted(operands, key=lambda x: getattr(x, "const_value", True) is not None)
        return write.node(for_booleans if write.dtype == _BOOL else op_type, a, b)

    return convert


def _logical(op_type: str) -> Callable[..., ir.Value]:
    def convert(write: Writer, *operands: ir.Value) -> ir.Value:
        result = write.node(op_type, *(write.cast(x, _BOOL) for x in operands))
        result.dtype = _BOOL
        return write.cast(result, write.result_dtype)

    return convert


def _bitwise(op_type: str) -> Callable[..., ir.Value]:
    def convert(write: Writer, *operands: ir.Value) -> ir.Value:
        if write.dtype != _BOOL:
            raise UntranslatableError("is taken only for booleans")
        return write.node(op_type, *operands)

    return convert


def _where(write: Writer, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    if write.result_dtype == _BOOL:  # Runtimes have no Where for booleans.
        return write.Or(write.And(condition, a), write.And(write.Not(condition), b))
    return write.Where(write.cast(condition, _BOOL), a, b)


def _clip(write: Writer, x: ir.Value, *bounds: Any) -> ir.Value:
    def bound(given: Any) -> ir.Value | None:
        is_open = isinstance(given, float) and math.isinf(given)
        return None if is_open else write.scalar(given, write.dtype)

    return write.Clip(x, *map(bound, bounds))


def _floor_divide(write: Writer, a: ir.Value, b: ir.Value) -> ir.Value:
    if write.dtype.is_floating_point():
        return write.Floor(write.Div(a, b))
    return write.Div(write.Sub(a, write.Mod(a, b)), b)


def _floor_mod(write: Writer, a: ir.Value, b: ir.Value) -> ir.Value:
    if write.dtype.is_floating_point():
        return write.Sub(a, write.Mul(_floor_divide(write, a, b), b))
    return write.Mod(a, b)


def _log_add_exp(write: Writer, a: ir.Value, b: ir.Value) -> ir.Value:
    return write.Add(write.Max(a, b), write.Softplus(write.Neg(write.Abs(write.Sub(a, b)))))


def _gelu(write: Writer, x: ir.Value) -> ir.Value:
    return write.Mul(write.Mul(x, write.Add(write.Erf(write.Div(x, math.sqrt(2))), 1)), 0.5)


def _gelu_tanh(write: Writer, x: ir.Value) -> ir.Value:
    cubic = write.Add(x, write.Mul(write.Mul(x, write.Mul(x, x)), 0.044715))
    gate = write.Add(write.Tanh(write.Mul(cubic, math.sqrt(2 / math.pi))), 1)
    return write.Mul(write.Mul(x, gate), 0.5)


def _softplus(write: Writer, x: ir.Value, beta: float, threshold: float) -> ir.Value:
    if beta == 1 and threshold >= 20:  # Beyond that, float32 cannot tell the two branches apart.
        return write.Softplus(x)
    steep = write.Mul(x, beta)
    return write.Where(write.Greater(steep, threshold), x, write.Div(write.Softplus(steep), beta))


def _prelu(write: Writer, x: ir.Value, slopes: ir.Value, axis: int) -> ir.Value:
    shape = [-1] + [1] * (rank(x) - 1 - axis % rank(x))
    if slopes.const_value is not None:
        return write.PRelu(x, slopes.const_value.numpy().reshape(shape))
    return write.PRelu(x, write.Reshape(slopes, shape))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _renamed(op_type) for name, op_type in _RENAMED.items()},
    **{f"logical_{name}": _logical(name.capitalize()) for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": _bitwise(name.capitalize()) for name in ("and", "or", "xor", "not")},
    "add": _commutative("Add", "Or"),
    "multiply": _commutative("Mul", "And"),
    "maximum": _commutative("Max", "Or"),
    "minimum": _commutative("Min", "And"),
    "ewise_fma": lambda write, a, b, c: write.Add(write.Mul(a, b), c),
    "floor_divide": _floor_divide,
    "floor_mod": _floor_mod,
    "mod": lambda write, a, b: write.Mod(a, b, fmod=1),
    "log_add_exp": _log_add_exp,
    "square": lambda write, x: write.Mul(x, x),
    "rsqrt": lambda write, x: write.Reciprocal(write.Sqrt(x)),
    "trunc": lambda write, x: write.Mul(write.Sign(x), write.Floor(write.Abs(x))),
    "isfinite": lambda write, x: write.Less(write.Abs(x), math.inf),
    "not_equal": lambda write, a, b: write.Not(write.Equal(a, b)),
    "where": _where,
    "clip": _clip,
    "astype": lambda write, x, **_: write.cast(x, write.result_dtype),
    "wrap_param": lambda write, x, **_: write.cast(x, write.result_dtype),
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.silu": lambda write, x: write.Mul(x, write.Sigmoid(x)),
    "nn.softplus": _softplus,
    "nn.prelu": _prelu,
    "nn.dropout": lambda write, x, **_: (x, write.Expand(1, write.Shape(x))),
    # These compute nothing.
    "builtin.stop_lift_params": lambda write, x: x,
    "hint_on_device": lambda write, x, **_: x,
    "null_value": lambda write: None,
    "assert_op": lambda write, *operands: (),
}
