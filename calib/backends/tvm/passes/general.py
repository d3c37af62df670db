"""The pass that turns all other operators into loops, fuses them and schedules them."""

from collections.abc import Callable

import tvm
from tvm import relax, te, tirx, topi

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import (
    dtype_of,
    known_shape,
    operator_of,
    static_shape,
)
from calib.backends.tvm.kernels.functions import ROUNDER
from calib.backends.tvm.passes.folding import as_array
from calib.backends.tvm.passes.loops import is_formula
from calib.backends.tvm.passes.plain_sizes import spelt_alike
from calib.backends.tvm.passes.schedule import schedule
from calib.backends.tvm.passes.tensors import STORE
from calib.backends.tvm.sizes import Minimum, axes_in, factors_in, has_usual, size_of
from calib.formats import Format

# How `FuseOps` treats a function: its `OpPatternKind`.
_FUSES_BOTH_WAYS, _ENDS_A_GROUP, _STANDS_ALONE = 1, 3, 8


@tvm.transform.module_pass(opt_level=0)
class ScheduleLoops:
    """Legalize what is left, fuse it as far as the next `store`, and vectorise and thread it.

    A PrimFunc that has a schedule already is left as it is.
    """

    def __init__(self, cpu: Cpu) -> None:
        self._target = cpu.target

    def transform_module(self, module: tvm.IRModule, context: object) -> tvm.IRModule:
        with self._target:
            module = tvm.transform.Sequential(
                [
                    relax.transform.DecomposeOpsForInference(),
                    relax.backend.DispatchSampling(),
                    relax.backend.DispatchSortScan(),
                    relax.transform.LegalizeOps(_LEGALIZERS),
                ]
            )(module).clone()
            for name, function in module.functions_items():
                if isinstance(function, relax.Function):
                    module[name] = spelt_alike(function)
            in_place = _called_in_place(module)
            for name, function in _prim_funcs(module):
                pattern = _STANDS_ALONE if name in in_place else _pattern(function)
                function = function if pattern == _STANDS_ALONE else spelt_alike(function)
                module[name] = function.with_attr("op_pattern", pattern)
            module = relax.transform.FuseOps()(module)
            module = relax.transform.FuseTIR()(module)
            module = relax.transform.DeadCodeElimination()(module)
        for name, function in _prim_funcs(module):
            module[name] = schedule(function)
        return module


def _prim_funcs(module: tvm.IRModule) -> list[tuple[tvm.ir.GlobalVar, tirx.PrimFunc]]:
    return [item for item in module.functions_items() if isinstance(item[1], tirx.PrimFunc)]


def _called_in_place(module: tvm.IRModule) -> set[tvm.ir.GlobalVar]:
    callees = set()

    def note(expr: relax.Expr) -> None:
        if operator_of(expr) == "call_tir_inplace":
            callees.add(expr.args[0])

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, note)
    return callees


def _pattern(function: tirx.PrimFunc) -> int:
    """How a function may fuse. All can, if safe, as `PlanLayout` put a store where it must stop."""
    if not is_formula(function) or not all(map(_has_int64_sizes, function.params)):
        return _STANDS_ALONE
    shapes = [size_of(size) for x in function.params for size in getattr(x.ty, "shape", ())]
    if any(isinstance(x, Minimum) for n in shapes if not has_usual(n) for x in factors_in(n)):
        return (
            _STANDS_ALONE  # TVM respells a size such as `min(found, 100)`, then fails to match it.
        )
    in_shapes = {axis.variable for axis in axes_in(*shapes)}
    if any(tvm.ir.is_prim_var(x) and x not in in_shapes for x in function.params):
        return _STANDS_ALONE  # `FuseTIR` fails on a number that is no part of a shape.
    return _ENDS_A_GROUP if STORE in function.attrs else _FUSES_BOTH_WAYS


def _has_int64_sizes(parameter: tirx.Var) -> bool:
    """Whether a parameter's sizes are int64. `FuseTIR` fails on TVMScript's default, int32."""
    return all(size.ty.dtype == "int64" for size in getattr(parameter.ty, "shape", ()))


def _stock(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return call.op.get_attr("FLegalize")(builder, call)


def _keep_views(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Leave a reshape unlegalized, since the VM does it without copying."""
    return _stock(builder, call) if known_shape(call) is None else call


def _in_float32(name: str, compute: Callable[..., te.Tensor]) -> Callable[..., relax.Expr]:
    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        if dtype_of(call) != "float32":
            return _stock(builder, call)
        axis = [call.attrs.axis] if name == "nn.softmax" else []
        return builder.call_te(compute, call.args[0], *axis, primfunc_name_hint=name.split(".")[-1])

    return legalize


def _with_one_scale(compute: Callable[..., te.Tensor]) -> Callable[..., relax.Expr]:
    """Legalize with the scale as an argument. TVM would inline it, and share no functions."""

    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        x, scale, zero_point = call.args
        types = {dtype_of(x), dtype_of(call), dtype_of(scale)}
        is_usual = types in ({"float32", "uint8"}, {"float32", "int16"})
        zero = as_array(zero_point)
        if not is_usual or static_shape(scale) != () or zero is None or zero.size != 1:
            return _stock(builder, call)
        zero_point = relax.const(zero.item(), "float32")
        return builder.call_te(compute, x, scale, zero_point, dtype_of(call))

    return legalize


def quantize(x: te.Tensor, scale: te.Tensor, zero_point: te.Tensor, dtype: str) -> te.Tensor:
    least, most = map(float, Format(dtype).levels)

    def element(*index: tirx.Var) -> tirx.Expr:
        # TVM cannot vectorise `nearbyint`, and LLVM would then vectorise across the wrong loop.
        steps = tirx.max(tirx.min(x(*index) / scale(), most - zero_point()), least - zero_point())
        bits = tirx.reinterpret("int32", steps + ROUNDER)
        return (bits + zero_point().astype("int32")).astype(dtype)

    return te.compute(x.shape, element, name="quantize")


def dequantize(x: te.Tensor, scale: te.Tensor, zero_point: te.Tensor, dtype: str) -> te.Tensor:
    def element(*index: tirx.Var) -> tirx.Expr:
        return (x(*index).astype("int32").astype(dtype) - zero_point()) * scale()

    return te.compute(x.shape, element, name="dequantize")


def _sigmoid(x: te.Tensor) -> te.Tensor:
    return topi.divide(1.0, topi.fast_exp(topi.negative(x)) + 1.0)


# LLVM calls libm once per element. These polynomials vectorise, and are good to about 1e-7.
_VECTOR_MATH: dict[str, Callable[..., te.Tensor]] = {
    "erf": topi.fast_erf,
    "nn.gelu": lambda x: x * (topi.fast_erf(x * 0.5**0.5) * 0.5 + 0.5),
    "nn.silu": lambda x: x * _sigmoid(x),
    "nn.softmax": topi.nn.fast_softmax,
    "sigmoid": _sigmoid,
    "tanh": topi.fast_tanh,
}
_LEGALIZERS = {
    **{f"relax.{name}": _in_float32(name, compute) for name, compute in _VECTOR_MATH.items()},
    "relax.dequantize": _with_one_scale(dequantize),
    "relax.quantize": _with_one_scale(quantize),
    "relax.reshape": _keep_views,
}
