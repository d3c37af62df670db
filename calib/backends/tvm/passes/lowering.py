"""The pass that replaces each group's function with a kernel for one instruction set."""

from functools import partial

import tvm
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import reshape, shape_of
from calib.backends.tvm.passes.blocks import rebind, rewrite_blocks
from calib.backends.tvm.passes.fusion import GroupCall
from calib.backends.tvm.passes.tensors import Tensor, row_major


@tvm.transform.module_pass(opt_level=0)
class LowerToKernels:
    """Call calib's kernels, with their weights packed, for the functions of `FuseQuantized`.

    A tensor that `PlanLayout` has not laid out for its kernel is transposed on the spot.
    """

    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu

    def transform_module(self, module: tvm.IRModule, context: object) -> tvm.IRModule:
        return rewrite_blocks(module, partial(self._lower, module))

    def _lower(
        self, module: tvm.IRModule, builder: relax.BlockBuilder, block: relax.DataflowBlock
    ) -> None:
        for binding in block.bindings:
            call = GroupCall.read(module, binding.value)
            if call is None:
                builder.emit_normalized(binding)
                continue
            inputs, order = call.inputs(partial(Tensor.stored, builder)), call.group.order
            data = call.group.emit(inputs, self._cpu, call.name)
            data = reshape(builder, data, [shape_of(call.result)[axis] for axis in order])
            result = Tensor.stored(builder, data, order).transposed(call.result_axes)
            rebind(builder, binding.var, result.store(row_major(result.rank)))
