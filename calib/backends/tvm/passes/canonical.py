"""The pass that brings any front end's module to the one spelling that later passes look for."""

import tvm
from tvm import relax

from calib.backends.tvm.passes import heads, integers, masks, spellings
from calib.backends.tvm.passes.blocks import rewrite_blocks
from calib.backends.tvm.passes.early_rounding import round_early
from calib.backends.tvm.passes.rules import Block


@tvm.transform.module_pass(opt_level=0)
class Canonicalize:
    """Inline functions, form dataflow blocks, and give each operation one spelling.

    8-bit activations become uint8, and are dequantized only where something computes with them.
    """

    def transform_module(self, module: tvm.IRModule, context: object) -> tvm.IRModule:
        module = relax.transform.LambdaLift()(module)
        if not branches_in(module):  # TVM's memory planner needs each branch to stay a function.
            module = relax.transform.InlinePrivateFunctions()(module)
        module = relax.transform.DecomposeOpsForInference()(module)
        module = relax.transform.ConvertToDataflow(min_size=1)(module)
        module = rewrite_blocks(relax.transform.CanonicalizeBindings()(module), _respell)
        return rewrite_blocks(module, round_early)


def branches_in(module: tvm.IRModule) -> list[relax.SeqExpr]:
    """Both sides of each `If` that stands directly in a function."""
    functions = [each for each in module.functions.values() if isinstance(each, relax.Function)]
    blocks = [block for function in functions for block in function.body.blocks]
    plain = [block for block in blocks if not isinstance(block, relax.DataflowBlock)]
    values = [binding.value for block in plain for binding in block.bindings]
    return [x for v in values if isinstance(v, relax.If) for x in (v.true_branch, v.false_branch)]


def _respell(builder: relax.BlockBuilder, source: relax.DataflowBlock) -> None:
    block = Block(builder, [spellings.RULES, integers.RULES, heads.RULES, masks.RULES])
    for binding in source.bindings:
        if isinstance(binding, relax.VarBinding):
            block.bind(binding.var, binding.value)
        else:
            builder.emit_normalized(binding)
