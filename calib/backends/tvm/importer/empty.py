"""TVM cannot load a library that holds a constant with no elements, so those are computed."""

import tvm
from tvm import relax

from calib.backends.tvm.expressions import static_shape


def without_empty_constants(module: tvm.IRModule) -> tvm.IRModule:
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = _Computing(module).visit_expr(function)
    return module


@relax.expr_functor.mutator
class _Computing(relax.PyExprMutator):
    def visit_generic_const_(self, constant: relax.Expr) -> relax.Expr:
        shape = static_shape(constant)
        if shape is None or 0 not in shape:
            return constant
        return self.builder_.emit(relax.op.zeros(shape, constant.ty.dtype))
