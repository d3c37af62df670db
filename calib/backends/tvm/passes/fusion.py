"""The pass that moves each kernel's operators into a function, and reading those back."""

from collections.abc import Callable
from dataclasses import dataclass

import tvm
from tvm import relax

from calib.backends.tvm.expressions import permutation, shape_of
from calib.backends.tvm.passes.attention import find_attentions
from calib.backends.tvm.passes.blocks import FUSED, rebind, rewrite_blocks
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.epilogues import find_layers
from calib.backends.tvm.passes.groups import Group, call_outlined, in_callers_sizes, outline
from calib.backends.tvm.passes.norms import find_norms
from calib.backends.tvm.passes.rotary import find_rotations
from calib.backends.tvm.passes.tables import find_tables
from calib.backends.tvm.passes.tensors import Order, Tensor, row_major

_FINDERS = (find_layers, find_attentions, find_tables, find_norms, find_rotations)


@tvm.transform.module_pass(opt_level=0)
class FuseQuantized:
    """Move each layer, with the Q/DQ, bias, residual and activation around it, into a function.

    Float layers and attention get one too. The functions hold the same plain operators as before.
    """

    def transform_module(self, module: tvm.IRModule, context: object) -> tvm.IRModule:
        return rewrite_blocks(module, _fuse)


def find_groups(flow: Dataflow) -> dict[relax.Var, Group]:
    """Each group, by its result."""
    return {result: group for find in _FINDERS for result, group in find(flow).items()}


def _fuse(builder: relax.BlockBuilder, block: relax.DataflowBlock) -> None:
    flow = Dataflow(block.bindings)
    groups = find_groups(flow)
    for binding in block.bindings:
        group = groups.get(binding.var)
        if group is None:
            builder.emit_normalized(binding)
            continue
        inputs = {x: row_major(x.ty.ndim) for x in group.inputs}
        function = outline(flow, binding.var, inputs, row_major(len(group.order)), group.name)
        rebind(builder, binding.var, call_outlined(builder, function, list(inputs)))


@dataclass(frozen=True)
class GroupCall:
    """A call of a function that `FuseQuantized` made, read back."""

    name: str
    flow: Dataflow  # The function's body.
    group: Group
    result: relax.Var
    result_axes: Order  # How the function permutes the group's result.
    sources: list[tuple[relax.Expr, Order]]  # Each input's argument, and how that is permuted.

    @staticmethod
    def read(module: tvm.IRModule, call: relax.Expr) -> "GroupCall | None":
        """Parse a call of a fused function; `None` for anything else, or if a pass changed it too
        much.
        """
        if not isinstance(call, relax.Call) or not isinstance(call.op, tvm.ir.GlobalVar):
            return None
        function = module[call.op]
        if FUSED not in function.attrs or len(function.body.blocks) != 1:
            return None
        function = in_callers_sizes(function, call)
        flow = Dataflow(function.body.blocks[0].bindings)

        def unpermuted(x: relax.Expr) -> tuple[relax.Expr, Order]:
            permuting = flow.call(x, "permute_dims")
            if permuting is None:
                return flow.resolve(x), row_major(len(shape_of(x)))
            return permuting.args[0], permutation(permuting)

        result, axes = unpermuted(function.body.body)
        group = find_groups(flow).get(result)
        arguments = dict(zip(function.params, call.args, strict=True))
        inputs = [] if group is None else list(map(unpermuted, group.inputs))
        if group is None or not all(x in arguments for x, _ in inputs):
            return None
        sources = [(arguments[x], order) for x, order in inputs]
        return GroupCall(str(function.attrs[FUSED]), flow, group, result, axes, sources)

    def inputs(self, tensor_of: Callable[[relax.Expr], Tensor]) -> list[Tensor]:
        """The group's inputs, given the tensor that each of the call's arguments is."""
        return [
            tensor_of(x) if axes == row_major(len(axes)) else tensor_of(x).transposed(axes)
            for x, axes in self.sources
        ]
