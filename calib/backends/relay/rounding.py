"""Quantizing and dequantizing, as the fewest float32 operators."""

from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relay

from calib.backends.relay.expressions import op_name, readers, rewrite_typed, shape_of, value_of
from calib.backends.relay.kernels.epilogue import ROUNDER

_FOLDED = ("add", "clip", "nn.bias_add", "nn.relu")
_MOST_FOLDED = 8  # An unrolled loop can hold a chain of any length.


@dataclass(frozen=True)
class _Sum:
    """`clip(tensor * factor + ... + shift, low, high)`, with the constants in float64."""

    terms: tuple[tuple[relay.Expr, np.ndarray], ...] = ()
    shift: np.ndarray | float = 0.0
    low: float = -np.inf
    high: float = np.inf

    @property
    def is_clamped(self) -> bool:
        return self.low > -np.inf or self.high < np.inf


def fold_into_rounding(mod: tvm.IRModule) -> tvm.IRModule:
    """Spell out each `qnn.quantize`, with the scales, bias and clamp before it multiplied out.

    Ties go to even. Relay rounds them away from zero, and slowly.
    """
    mod = relay.transform.InferType()(mod)
    shared = {expr for expr, each in readers(mod).items() if len(each) > 1}

    def rule(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
        if op_name(call) != "qnn.quantize" or "int8" not in (dtype := typed.checked_type.dtype):
            return None
        scale, zero = map(value_of, call.args[1:])
        if scale is None or zero is None or scale.ndim or zero.ndim:
            return None
        if op_name(source := typed.args[0]) == "qnn.dequantize":
            pairs = zip(map(value_of, source.args[1:]), (scale, zero), strict=True)
            same_grid = all(a is not None and np.array_equal(a, b) for a, b in pairs)
            if same_grid and source.args[0].checked_type.dtype == dtype:
                return call.args[0].args[0]
        return _rounded(_as_sum(call.args[0], source, shared), float(scale), int(zero), dtype)

    return rewrite_typed(mod, rule)


def spell_out_rescaling(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
    """A rule for the operators that name a channel axis, which then only broadcast."""
    if op_name(call) == "nn.bias_add" and (bias := value_of(call.args[1])) is not None:
        return call.args[0] + relay.const(_along(bias, typed))
    if op_name(call) != "qnn.dequantize" or isinstance(call.args[0], relay.Constant):
        return None
    if (grid := _grid(typed)) is None:
        return None
    integers, (scale, zero) = relay.cast(call.args[0], "int32"), grid
    centred = integers - relay.const(zero, "int32") if zero.any() else integers
    return relay.cast(centred, "float32") * relay.const(scale, "float32")


def _as_sum(expr: relay.Expr, typed: relay.Expr, shared: set[relay.Expr], depth: int = 0) -> _Sum:
    """Look through the operators that nothing else reads."""
    op, whole = op_name(typed), _Sum(((expr, np.ones(())),))
    if (array := value_of(expr)) is not None:
        return _Sum(shift=array.astype(np.float64))
    if op == "qnn.dequantize" and (grid := _grid(typed)):
        scale = grid[0].astype(np.float64)
        return _Sum(((relay.cast(expr.args[0], "float32"), scale),), -grid[1] * scale)
    if op not in _FOLDED or typed in shared or depth == _MOST_FOLDED:
        return whole
    operands = zip(expr.args, typed.args, strict=True)
    first, *others = (_as_sum(*pair, shared, depth + 1) for pair in operands)
    if any(part.is_clamped for part in (first, *others)):
        return whole
    if op == "nn.relu":
        return replace(first, low=0.0)
    if op == "clip":
        return replace(first, low=expr.attrs.a_min, high=expr.attrs.a_max)
    [second] = others
    if op == "add":
        return _Sum(first.terms + second.terms, first.shift + second.shift)
    return whole if second.terms else _Sum(first.terms, first.shift + _along(second.shift, typed))


@np.errstate(over="ignore")  # A huge constant, such as a mask, saturates either way.
def _rounded(value: _Sum, scale: float, zero: int, dtype: str) -> relay.Expr:
    steps = relay.const(np.asarray(value.shift / scale, np.float32))
    for tensor, factor in value.terms:
        steps = tensor * relay.const(np.asarray(factor / scale, np.float32)) + steps
    limits = np.iinfo(dtype)
    bounds = np.clip([value.low / scale, value.high / scale], limits.min - zero, limits.max - zero)
    bits = relay.reinterpret(relay.clip(steps, *bounds.tolist()) + relay.const(ROUNDER), "int32")
    return relay.cast(bits + relay.const(zero) if zero else bits, dtype)


def _grid(typed: relay.Call) -> list[np.ndarray] | None:
    """The scale and the zero-point of a `qnn.dequantize` to float32, ready to broadcast."""
    arrays = [array for array in map(value_of, typed.args[1:]) if array is not None]
    if len(arrays) < 2 or typed.checked_type.dtype != "float32":
        return None
    return [_along(array, typed) for array in arrays]


def _along(values: np.ndarray | float, typed: relay.Call) -> np.ndarray:
    """Put a vector on the axis that the operator names."""
    if np.size(values) == 1:
        return np.reshape(values, ())
    rank = len(shape_of(typed))
    return np.reshape(values, [-1] + [1] * (rank - 1 - int(typed.attrs.axis) % rank))
