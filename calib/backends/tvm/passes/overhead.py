"""Fewer instructions for the VM. A decoding step has thousands, between very short kernels."""

import tvm
from tvm import relax, tirx

from calib.backends.tvm.expressions import known_shape, operator_of, with_arguments
from calib.backends.tvm.passes.blocks import rebind, rewrite_blocks

_READ_SIZES = ("vm.builtin.make_shape", "vm.builtin.make_prim_value")


@tvm.transform.module_pass(opt_level=0)
def join_views(module: tvm.IRModule, context: object) -> tvm.IRModule:
    """Merge chains of reshapes, as between one kernel's result and the next one's input."""
    return rewrite_blocks(module, _join_views)


def _join_views(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> None:
    sources: dict[relax.Var, relax.Expr] = {}
    for binding in block.bindings:
        call = binding.value
        is_view = isinstance(binding, relax.VarBinding) and operator_of(call) == "reshape"
        if not is_view or known_shape(call) is None:
            builder.emit_normalized(binding)
            continue
        source = sources[binding.var] = sources.get(call.args[0], call.args[0])
        is_same = known_shape(source) == known_shape(call)
        rebind(
            builder,
            binding.var,
            source if is_same else with_arguments(call, [source, call.args[1]]),
        )


@relax.transform.function_pass(opt_level=0)
def share_sizes(function: relax.Function, module: tvm.IRModule, context: object) -> relax.Function:
    """Reuse the shapes that `VMShapeLower` builds anew for each use. Its heap is written once."""
    firsts: dict[tuple[object, ...], relax.Var] = {}
    repeats: dict[relax.Var, relax.Var] = {}
    for block in function.body.blocks:
        for binding in block.bindings:
            call = binding.value
            callee = call.op if isinstance(call, relax.Call) else None
            if isinstance(callee, relax.ExternFunc) and callee.global_symbol in _READ_SIZES:
                arguments = (x.value if isinstance(x, tirx.IntImm) else x for x in call.args)
                first = firsts.setdefault((callee.global_symbol, *arguments), binding.var)
                if not first.same_as(binding.var):
                    repeats[binding.var] = first
    return _Sharing(module, repeats).visit_expr(function) if repeats else function


@relax.expr_functor.mutator
class _Sharing(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, repeats: dict[relax.Var, relax.Var]) -> None:
        super().__init__(module)
        self._repeats = repeats

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if binding.var in self._repeats:
            self.set_var_remap(binding.var, self.visit_expr(self._repeats[binding.var]))
        else:
            super().visit_var_binding_(binding)
