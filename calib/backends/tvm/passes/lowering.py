"""The pass that replaces each group's function with a kernel for one instruction set."""

from functools import partial

import tvm
from tvm import relax

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.expressions import reshape, shape_of
from calib.backends.tvm.passes.blocks import rebind, rewrite_blocks
from calib.backends.tvm.passes.fusion import GroupCall
from calib.backends.tvm.passes.groups import LAYER
from calib.backends.tvm.passes.recurrent import steps_for_target
from calib.backends.tvm.passes.tensors import Tensor, row_major
from calib.errors import OptionError

TARGET = "calib.target"  # The attribute of a module that says what to build it for.
_INSTRUCTIONS = "calib.instructions"  # The attribute of a kernel that names its instruction set.


@tvm.transform.module_pass(opt_level=0)
class LowerToKernels:
    """Call calib's kernels, with their weights packed, for the functions of `FuseQuantized`.

    A tensor that `PlanLayout` has not laid out for its kernel is transposed on the spot.
    """

    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu

    def transform_module(self, module: tvm.IRModule, context: object) -> tvm.IRModule:
        module = rewrite_blocks(module, partial(self._lower, module))
        for name, function in module.functions_items():
            if LAYER in function.attrs and _INSTRUCTIONS not in function.attrs:
                module[name] = function.with_attr(_INSTRUCTIONS, self._cpu.name)
        return module.with_attr(TARGET, self._cpu.target)

    def _lower(
        self, module: tvm.IRModule, builder: relax.BlockBuilder, block: relax.DataflowBlock
    ) -> None:
        for binding in block.bindings:
            if (steps := steps_for_target(module, builder, binding.value, self._cpu)) is not None:
                rebind(builder, binding.var, steps)
                continue
            call = GroupCall.read(module, binding.value)
            if call is None:
                builder.emit_normalized(binding)
                continue
            inputs, order = call.inputs(partial(Tensor.stored, builder)), call.group.order
            data = call.group.emit(inputs, self._cpu, call.name)
            data = reshape(builder, data, [shape_of(call.result)[axis] for axis in order])
            result = Tensor.stored(builder, data, order).transposed(call.result_axes)
            rebind(builder, binding.var, result.store(row_major(result.rank)))


def check_kernels(module: tvm.IRModule, cpu: Cpu) -> None:
    """Refuse kernels for another instruction set, on which LLVM would end the process."""
    for function in module.functions.values():
        if (name := function.attrs.get(_INSTRUCTIONS, cpu.name)) != cpu.name:
            raise OptionError(
                f"the module's kernels are for the target {name}, not {cpu.name}; "
                "give the passes and the build the same target"
            )
