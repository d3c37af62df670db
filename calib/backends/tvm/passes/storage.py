"""Rounding symbolic allocations up to a few sizes.

The VM keeps each freed block for a request of exactly that size. With a KV cache that grows by a
token in every call, it would keep them all.
"""

import tvm
from tvm import relax, tirx

from calib.backends.tvm.expressions import operator_of, with_arguments

_FINER_BITS = 2  # Four sizes for each doubling.
_PAGE = 4096


@relax.transform.function_pass(opt_level=0)
def round_up_storage(function: relax.Function, module: tvm.IRModule, context: object) -> relax.Expr:
    return _Rounding(module).visit_expr(function)


@relax.expr_functor.mutator
class _Rounding(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if operator_of(call) not in ("memory.alloc_storage", "vm.alloc_storage"):
            return call
        shape, *rest = call.args
        if not isinstance(shape, relax.ShapeExpr) or isinstance(shape.values[0], tirx.IntImm):
            return call
        last = tirx.max(shape.values[0], _PAGE) - 1
        dropped = (64 - 1 - _FINER_BITS - tirx.clz(last)).astype("int64")
        return with_arguments(call, [relax.ShapeExpr([((last >> dropped) + 1) << dropped]), *rest])
