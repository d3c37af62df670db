"""TVM's passes from TIR to LLVM, most of which calib's kernels skip.

The kernels are written flat and vectorised. Simplifying them again and again would take most of the
time of a build, and change nothing that LLVM does not.
"""

from typing import Any

import tvm
from tvm import tirx
from tvm_ffi import structural_map, structural_walk

from calib.backends.tvm.machine import INPUT_ALIGNMENT
from calib.backends.tvm.passes.groups import LAYER
from calib.backends.tvm.passes.plain_sizes import divides_by_data, with_plain_division
from calib.backends.tvm.passes.schedule import WORTH_THREADS

TIR_PIPELINE = "calib"  # TVM's builds take a pipeline by its name.
# The attribute of a function that only calib's own code calls, after checking the model's inputs.
CALLED_BY_US = "calib.called_by_us"


def _pipeline() -> tuple[Any, ...]:
    usual, *finalizers = tirx.get_tir_pipeline("s_tir")
    short = tvm.transform.Sequential(
        [tirx.transform.SplitHostDevice(), tirx.transform.MakePackedAPI()]
    )

    @tvm.transform.module_pass(opt_level=0)
    def lower(module: tvm.IRModule, context: object) -> tvm.IRModule:
        functions = module.functions_items()
        kernels = {name: each for name, each in functions if LAYER in each.attrs}
        others = {name: each for name, each in functions if LAYER not in each.attrs}
        lowered = usual(tvm.IRModule(others, module.attrs))
        for name, function in lowered.functions_items():
            if WORTH_THREADS in function.attrs:
                is_plain = not divides_by_data(module[name.name_hint])
                body = with_plain_division(function.body) if is_plain else function.body
                lowered[name] = _threaded_if_large(function.with_body(body))
        lowered = tirx.transform.ConvertSSA()(lowered)
        lowered.update(short(tvm.IRModule(kernels, module.attrs)))
        if all(CALLED_BY_US in function.attrs for _, function in functions):
            for name, function in lowered.functions_items():
                lowered[name] = _with_numpys_alignment(function)
        if all(_needs_no_checks(function) for _, function in functions):
            lowered = tirx.transform.SkipAssert()(lowered)
        return lowered

    return lower, *finalizers


def _needs_no_checks(function: tirx.PrimFunc) -> bool:
    """Whether its arguments are right by construction, and it asserts nothing else.

    TVM's checks of each tensor's type and shape would take a third of the time to compile it.
    """
    if CALLED_BY_US not in function.attrs:
        return False
    assertions: list[tirx.AssertStmt] = []
    structural_walk(function.body, (tirx.AssertStmt, assertions.append))
    sizes = (size for each in function.params for size in getattr(each.ty, "shape", ()))
    is_fixed = all(isinstance(size, tirx.IntImm) for size in sizes)
    return not assertions and (is_fixed or LAYER in function.attrs)


def _with_numpys_alignment(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Assume less of its arguments' addresses, so that the model's inputs need not be copied."""

    def weaken(fact: tirx.AttrStmt) -> tirx.Stmt:
        if fact.attr_key != "storage_alignment":
            return fact
        alignment = tirx.const(min(int(fact.value), INPUT_ALIGNMENT), "int32")
        return tirx.AttrStmt(fact.node, fact.attr_key, alignment, fact.body)

    return function.with_body(structural_map(function.body, (tirx.AttrStmt, weaken), order="post"))


def _threaded_if_large(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Make parallel loops serial for small sizes, where waking threads would cost more than the
    work.
    """

    def choose(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        alone = tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
        return tirx.IfThenElse(function.attrs[WORTH_THREADS], loop, alone)

    return function.with_body(structural_map(function.body, (tirx.For, choose), order="post"))


tirx.register_tir_pipeline(TIR_PIPELINE, _pipeline)
