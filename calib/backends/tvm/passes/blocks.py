"""Rewriting a module one dataflow block at a time.

A rewrite gives a variable a new value but keeps the variable, so nothing that reads it must change.
"""

from collections.abc import Callable

import tvm
from tvm import relax

# The attribute of a function that is one kernel. It holds the name of the layer.
FUSED = "calib.fused"

# A function that emits a block's new bindings.
BlockRewrite = Callable[[relax.BlockBuilder, relax.DataflowBlock], None]


def rewrite_blocks(module: tvm.IRModule, rewrite: BlockRewrite) -> tvm.IRModule:
    """A new module, without whatever the rewrite has left unread."""
    rewriter = _Rewriter(module, rewrite)
    for name, function in module.functions_items():
        is_group = any(mark in function.attrs for mark in (FUSED, "Primitive", "Codegen"))
        if isinstance(function, relax.Function) and not is_group:
            rewriter.builder_.update_func(name, rewriter.visit_expr(function))
    rewritten = relax.transform.CanonicalizeBindings()(rewriter.builder_.get())
    return relax.transform.DeadCodeElimination()(rewritten)


def rebind(builder: relax.BlockBuilder, variable: relax.Var, value: relax.Expr) -> relax.Expr:
    """Emit `variable = value`, and return the value with its type worked out."""
    value = builder.normalize(value)
    builder.emit_normalized(relax.VarBinding(variable, value))
    return value


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, rewrite: BlockRewrite) -> None:
        super().__init__(module)
        self._rewrite = rewrite

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        self.builder_._begin_dataflow_block()
        try:
            self._rewrite(self.builder_, block)
        finally:  # Or TVM would print a warning that the block is still open.
            rewritten = self.builder_._end_block()
        return rewritten
