"""Turn the operators between layers into TIR, fuse them and schedule them."""

from collections.abc import Callable

import tvm
from tvm import relax, te, tirx, topi

from calib.backends.tvm.graph.layers import LAYER
from calib.backends.tvm.graph.loops import is_formula
from calib.backends.tvm.graph.schedule import schedule
from calib.backends.tvm.graph.tensors import STORE, static_shape

# How `FuseOps` treats a function: its `OpPatternKind`.
_FUSES_BOTH_WAYS, _ENDS_A_GROUP, _STANDS_ALONE = 1, 3, 8


def fuse(module: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """A module whose `main` only calls scheduled PrimFuncs and takes views of their results."""
    legalizers = {name: _in_float32(name, compute) for name, compute in _VECTOR_MATH.items()}
    legalizers["relax.reshape"] = _keep_views
    with target:
        module = tvm.transform.Sequential(
            [
                relax.transform.ConvertToDataflow(min_size=1),
                relax.transform.DecomposeOpsForInference(),
                relax.transform.CanonicalizeBindings(),
                relax.transform.DeadCodeElimination(),
                relax.backend.DispatchSortScan(),
                relax.transform.LegalizeOps(legalizers),
            ]
        )(module)
        for name, function in _prim_funcs(module):
            module[name] = function.with_attr("op_pattern", _pattern(name.name_hint, function))
        module = relax.transform.FuseOps()(module)
        module = relax.transform.FuseTIR()(module)
        module = relax.transform.DeadCodeElimination()(module)
    for name, function in _prim_funcs(module):
        if LAYER not in function.attrs:
            module[name] = schedule(function)
    return module


def _prim_funcs(module: tvm.IRModule) -> list[tuple[tvm.ir.GlobalVar, tirx.PrimFunc]]:
    return [item for item in module.functions_items() if isinstance(item[1], tirx.PrimFunc)]


def _pattern(name: str, function: tirx.PrimFunc) -> int:
    """The importer has put a store wherever fusion should stop, so all else may fuse."""
    if LAYER in function.attrs or not is_formula(function):
        return _STANDS_ALONE
    return _ENDS_A_GROUP if name.startswith(STORE) else _FUSES_BOTH_WAYS


def _keep_views(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """The VM reshapes without copying."""
    return call if static_shape(call) is not None else call.op.get_attr("FLegalize")(builder, call)


def _in_float32(name: str, compute: Callable[..., te.Tensor]) -> Callable[..., relax.Expr]:
    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        if str(call.ty.dtype) != "float32":
            return call.op.get_attr("FLegalize")(builder, call)
        axis = [call.attrs.axis] if name == "relax.nn.softmax" else []
        return builder.call_te(compute, call.args[0], *axis, primfunc_name_hint=name.split(".")[-1])

    return legalize


# LLVM calls libm once per element. These polynomials vectorise, and are good to about 1e-7.
_VECTOR_MATH: dict[str, Callable[..., te.Tensor]] = {
    "relax.erf": topi.fast_erf,
    "relax.tanh": topi.fast_tanh,
    "relax.sigmoid": lambda x: topi.divide(1.0, topi.fast_exp(topi.negative(x)) + 1.0),
    "relax.nn.gelu": lambda x: x * (topi.fast_erf(x * 0.5**0.5) * 0.5 + 0.5),
    "relax.nn.softmax": topi.nn.fast_softmax,
}
