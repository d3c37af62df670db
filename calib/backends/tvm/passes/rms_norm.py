"""Root-mean-square normalisation of the last axis, in any decomposition, as one kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import constant, dtype_of, known_shape, shape_of, tensor_type
from calib.backends.tvm.kernels.rms_norm import build_rms_norm
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.groups import call_kernel
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major


@dataclass(frozen=True)
class RmsNormGroup:
    name: str
    inputs: tuple[relax.Expr]
    gains: np.ndarray
    epsilon: float
    kind: str = "rms_norm"

    @property
    def order(self) -> Order:
        return row_major(self.inputs[0].ty.ndim)

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        return [self.order]

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        (x,) = inputs
        shape = (1, 1, math.prod(x.shape[:-1]), x.shape[-1])
        kernel = build_rms_norm(shape[2], self.gains, self.epsilon)
        arguments = [x.store(self.order, shape), *map(constant, kernel.constants)]
        result = tensor_type(shape, "float32")
        return call_kernel(x.builder, kernel, self.kind, arguments, result, name)


def find_rms_norms(flow: Dataflow) -> dict[relax.Var, RmsNormGroup]:
    """Each RMSNorm by its result, with the constant factors that follow it fused in."""
    norms: dict[relax.Var, RmsNormGroup] = {}
    for result in flow.values:
        factors = flow.operands(result, "Mul")
        for x, other in (factors, factors[::-1]) if factors else ():
            is_private = x in norms and flow.has_one_reader(x)
            if is_private and (gains := _gains(flow, other, x)) is not None:
                norm = norms.pop(x)
                norms[result] = replace(norm, gains=norm.gains * gains)
        if result not in norms and (found := _start(flow, result)):
            norms[result] = found
    return norms


def _start(flow: Dataflow, result: relax.Var) -> RmsNormGroup | None:
    call = flow.call(result, "nn.rms_norm", "multiply", "divide")
    shape = None if call is None or dtype_of(call) != "float32" else known_shape(call)
    if call is None or not shape or not isinstance(shape[-1], int) or 0 in shape:
        return None
    if flow.call(result, "nn.rms_norm") is not None:
        gains = _gains(flow, call.args[1], result)
        if gains is None or not _is_last(call.attrs.axes, len(shape)):
            return None
        return RmsNormGroup(result.name, (call.args[0],), gains, float(call.attrs.epsilon))
    factors = flow.operands(result, "Mul")
    choices = [
        (x, _under_reciprocal_root(flow, y)) for x, y in zip(factors, factors[::-1], strict=True)
    ]
    if quotient := flow.operands(result, "Div"):
        choices = [(quotient[0], _operand(flow, quotient[1], "sqrt"))]
    for x, total in choices:
        if total is not None and (epsilon := _added_to_mean_square(flow, total, x)) is not None:
            ones = np.ones(shape[-1], np.float32)
            return RmsNormGroup(result.name, (x,), ones, epsilon) if shape_of(x) == shape else None
    return None


def _under_reciprocal_root(flow: Dataflow, value: relax.Expr) -> relax.Expr | None:
    quotient = flow.operands(value, "Div")
    if quotient and flow.number(quotient[0]) == 1:
        return _operand(flow, quotient[1], "sqrt")
    return _operand(flow, value, "rsqrt")


def _added_to_mean_square(flow: Dataflow, total: relax.Expr, x: relax.Expr) -> float | None:
    terms = flow.operands(total, "Add")
    for mean, epsilon in (terms, terms[::-1]) if terms else ():
        call = flow.call(mean, "mean")
        if call is None or not (call.attrs.keepdims and _is_last(call.attrs.axis, call.ty.ndim)):
            continue
        squares, power = call.args[0], flow.call(call.args[0], "power")
        is_power = power is not None and power.args[0] == x and flow.number(power.args[1]) == 2
        if (
            is_power
            or flow.operands(squares, "Mul") == [x, x]
            or _operand(flow, squares, "square") == x
        ):
            return flow.number(epsilon)
    return None


def _gains(flow: Dataflow, value: relax.Expr, x: relax.Expr) -> np.ndarray | None:
    """A constant that varies only along the last axis of `x`."""
    depth = shape_of(x)[-1]
    if not flow.is_constant(value) or value.ty.ndim > x.ty.ndim:
        return None
    *outer, last = (1, *shape_of(value))
    is_row = math.prod(outer) == 1 and last in (1, depth)
    return np.broadcast_to(flow.array(value).ravel(), depth) if is_row else None


def _operand(flow: Dataflow, value: relax.Expr, operator: str) -> relax.Expr | None:
    call = flow.call(value, operator)
    return None if call is None else flow.resolve(call.args[0])


def _is_last(axes: Sequence[int] | None, rank: int) -> bool:
    return [int(axis) % rank for axis in axes or ()] == [rank - 1]
