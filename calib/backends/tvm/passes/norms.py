"""LayerNorm and RMSNorm of the last axis, in any decomposition, as one kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import (
    constant,
    dtype_of,
    known_shape,
    operator_of,
    tensor_type,
)
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.norm import Norm, build_norm
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.groups import call_kernel
from calib.backends.tvm.passes.rounding import as_row, with_row, written_grid
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major


@dataclass(frozen=True)
class NormGroup:
    inputs: tuple[relax.Expr]
    norm: Norm

    @property
    def kind(self) -> str:
        return "layer_norm" if self.norm.centres else "rms_norm"

    @property
    def name(self) -> str:
        return self.kind

    @property
    def order(self) -> Order:
        return row_major(self.inputs[0].ty.ndim)

    def input_orders(self, inputs: Sequence[Tensor]) -> Sequence[Order]:
        return [self.order]

    def emit(self, inputs: Sequence[Tensor], cpu: Cpu, name: str) -> relax.Expr:
        (x,) = inputs
        shape = (1, 1, math.prod(x.shape[:-1]), x.shape[-1])
        kernel = build_norm(shape[2], self.norm)
        arguments = [x.store(self.order, shape), *map(constant, kernel.constants)]
        result = tensor_type(shape, element_type(self.norm.grid))
        return call_kernel(x.builder, kernel, self.kind, arguments, result, name)


def find_norms(flow: Dataflow) -> dict[relax.Var, NormGroup]:
    """Each normalisation by its result, with the constants and the quantization that follow it."""
    groups: dict[relax.Var, NormGroup] = {}
    for result in flow.values:
        if longer := _extended(flow, groups, result):
            groups[result] = replace(groups.pop(longer[0]), norm=longer[1])
        elif found := _start(flow, result):
            groups[result] = NormGroup((found[0],), found[1])
    return groups


def _extended(
    flow: Dataflow, groups: dict[relax.Var, NormGroup], result: relax.Var
) -> tuple[relax.Var, Norm] | None:
    """The normalisation that `result` continues: its variable, and the two fused."""
    if (rounded := written_grid(flow, result)) and rounded[0] in groups:
        return rounded[0], replace(groups[rounded[0]].norm, grid=rounded[1])
    for operator in ("Add", "Mul"):
        x, row = with_row(flow, result, operator) or (None, None)
        if x in groups and not (norm := groups[x].norm).grid:
            if operator == "Add":
                return x, replace(norm, biases=norm.biases + row)
            return x, replace(norm, gains=norm.gains * row, biases=norm.biases * row)
    return None


def _start(flow: Dataflow, result: relax.Var) -> tuple[relax.Expr, Norm] | None:
    call = flow.call(result, "nn.layer_norm", "nn.rms_norm", "multiply", "divide")
    shape = None if call is None or dtype_of(call) != "float32" else known_shape(call)
    if call is None or not shape or not isinstance(shape[-1], int) or 0 in shape:
        return None
    if operator_of(call) in ("nn.layer_norm", "nn.rms_norm"):
        return _from_operator(flow, call)
    factors = flow.operands(result, "Mul")
    choices = [
        (x, _under_reciprocal_root(flow, y)) for x, y in zip(factors, factors[::-1], strict=True)
    ]
    if quotient := flow.operands(result, "Div"):
        choices = [(quotient[0], _operand(flow, quotient[1], "sqrt"))]
    for x, total in choices:
        epsilon = None if total is None else _added_to_mean_square(flow, total, x)
        if epsilon is not None and known_shape(x) == shape:
            source = _before_centring(flow, x)
            norm = Norm(np.ones(shape[-1]), np.zeros(shape[-1]), epsilon, source is not None)
            return x if source is None else source, norm
    return None


def _from_operator(flow: Dataflow, call: relax.Call) -> tuple[relax.Expr, Norm] | None:
    (x, *constants), attributes = call.args, call.attrs
    gains, *biases = (as_row(flow, each, x) for each in constants)
    if gains is None or not _is_last(attributes.axes, x.ty.ndim):
        return None
    if not biases:
        return x, Norm(gains, np.zeros_like(gains), float(attributes.epsilon), centres=False)
    if biases[0] is None or not (attributes.center and attributes.scale):
        return None
    return x, Norm(gains, biases[0], float(attributes.epsilon), centres=True)


def _before_centring(flow: Dataflow, x: relax.Expr) -> relax.Expr | None:
    """Match `source - mean(source)`."""
    call = flow.call(x, "subtract")
    if call is None:
        return None
    source = flow.resolve(call.args[0])
    return source if _averaged(flow, call.args[1]) == source else None


def _averaged(flow: Dataflow, mean: relax.Expr) -> relax.Expr | None:
    """What this is the mean of, along the last axis."""
    call = flow.call(mean, "mean")
    if call is None or not (call.attrs.keepdims and _is_last(call.attrs.axis, call.ty.ndim)):
        return None
    return flow.resolve(call.args[0])


def _under_reciprocal_root(flow: Dataflow, value: relax.Expr) -> relax.Expr | None:
    quotient = flow.operands(value, "Div")
    if quotient and flow.number(quotient[0]) == 1:
        return _operand(flow, quotient[1], "sqrt")
    return _operand(flow, value, "rsqrt")


def _added_to_mean_square(flow: Dataflow, total: relax.Expr, x: relax.Expr) -> float | None:
    terms = flow.operands(total, "Add")
    for mean, epsilon in (terms, terms[::-1]) if terms else ():
        if (squares := _averaged(flow, mean)) is None:
            continue
        power = flow.call(squares, "power")
        is_power = power is not None and power.args[0] == x and flow.number(power.args[1]) == 2
        if (
            is_power
            or flow.operands(squares, "Mul") == [x, x]
            or _operand(flow, squares, "square") == x
        ):
            return flow.number(epsilon)
    return None


def _operand(flow: Dataflow, value: relax.Expr, operator: str) -> relax.Expr | None:
    call = flow.call(value, operator)
    return None if call is None else flow.resolve(call.args[0])


def _is_last(axes: Sequence[int] | None, rank: int) -> bool:
    return [int(axis) % rank for axis in axes or ()] == [rank - 1]
