"""TVM's passes from TIR to LLVM, most of which calib's kernels skip.

The kernels are written flat and vectorised. Simplifying them again and again would take most of the
time of a build, and change nothing that LLVM does not.
"""

from typing import Any

import tvm
from tvm import tirx

from calib.backends.tvm.passes.groups import LAYER

TIR_PIPELINE = "calib"  # TVM's builds take a pipeline by its name.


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
        lowered.update(short(tvm.IRModule(kernels, module.attrs)))
        return lowered

    return lower, *finalizers


tirx.register_tir_pipeline(TIR_PIPELINE, _pipeline)
