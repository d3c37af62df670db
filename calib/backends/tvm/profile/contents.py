"""What a build says about its own kernels, so that a profile need not compile it again."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import tvm
from tvm import relax, tirx
from tvm.ir import GenericConst, StringImm

from calib.backends.tvm.entry import SHAPE_CHECK
from calib.backends.tvm.expressions import operator_of
from calib.backends.tvm.kernels.choice import Choice, choice_of
from calib.backends.tvm.kernels.work import Work, work_of
from calib.backends.tvm.passes.groups import LAYER

_CONTENTS = "calib_contents"  # The function that returns them, as JSON.


class Call(NamedTuple):
    """One call of a kernel."""

    name: str
    work: Work
    choice: Choice | None  # Only a convolution has one.
    constants: list[int]  # The places of the arguments that are weights.


Calls = dict[str, list[Call]]  # By symbol and in order, since layers of one shape share a function.


def with_contents(module: tvm.IRModule) -> tvm.IRModule:
    """The module with one more function, for `read_contents`."""
    contents: dict[str, Calls] = {}
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            calls = contents[name.name_hint] = {}
            for symbol, call in _calls_in(module, function.body):
                calls.setdefault(symbol, []).append(call)
    kernels = [
        name.name_hint
        for name, function in module.functions_items()
        if isinstance(function, tirx.PrimFunc) and name.name_hint != SHAPE_CHECK
    ]
    builder = relax.BlockBuilder(module)
    with builder.function(_CONTENTS, []):
        builder.emit_func_output(builder.emit(StringImm(json.dumps([kernels, contents]))))
    return builder.get()


def read_contents(vm: relax.VirtualMachine) -> tuple[set[str], dict[str, Calls]]:
    """The symbols of all kernels, and the calls that each Relax function makes outside branches."""
    kernels, contents = json.loads(vm[_CONTENTS]())
    return set(kernels), {
        function: {symbol: [_call(*each) for each in same] for symbol, same in calls.items()}
        for function, calls in contents.items()
    }


def _call(name: str, work: Work, choice: list[Any] | None, constants: list[int]) -> Call:
    return Call(name, work, Choice(*choice) if choice else None, constants)


def _calls_in(module: tvm.IRModule, body: Any) -> Iterator[tuple[str, Call]]:
    for binding in (binding for block in body.blocks for binding in block.bindings):
        if operator_of(binding.value) == "call_tir":
            callee, arguments = binding.value.args[:2]
            kernel, symbol = module[callee], callee.name_hint
            name = binding.var.name if LAYER in kernel.attrs else symbol
            constants = [at for at, x in enumerate(arguments) if isinstance(x, GenericConst)]
            yield symbol, Call(name, work_of(kernel), choice_of(kernel), constants)
