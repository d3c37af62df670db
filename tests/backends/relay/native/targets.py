"""Running what Relay builds for each x86 target, whether or not this CPU has VNNI.

Without it, the kernels are taken as LLVM has optimised them for VNNI. Its instructions are then
spelt out, and the rest is compiled for AVX2.
"""

import re

import pytest
import tvm
from tvm.contrib import graph_executor

from calib.backends.relay import compiler
from calib.backends.relay.library import TARGETS, runs_here
from calib.backends.relay.threads import use_threads

EACH_TARGET = pytest.mark.parametrize("target", TARGETS)
WITH_AND_WITHOUT_VNNI = pytest.mark.parametrize("target", ["avx2", "avx512-vnni"])
_DECLARATION = re.compile(r"declare .*@llvm\.x86\.avx512\.(vpdpbusd|vpdpwssd)\.(\d+).*")


def first_output(mod, target, folder, **inputs):
    return outputs(mod, target, folder, **inputs)[0]


def outputs(mod, target, folder, **inputs):
    if runs_here(target):
        graph = compiler.executor(mod, {}, target)
    else:
        graph = emulated(compiler.build(mod, {}, target), folder)
    use_threads(None)
    graph.run(**inputs)
    return [graph.get_output(index).numpy() for index in range(graph.get_num_outputs())]


def _dot_product(declaration):
    name, bits = declaration[1], int(declaration[2])
    lanes, depth, widen = bits // 32, *{"vpdpbusd": (4, "zext"), "vpdpwssd": (2, "sext")}[name]
    sums, narrow, wide = (
        f"<{lanes} x i32>",
        f"<{lanes * depth} x i{32 // depth}>",
        f"<{lanes * depth} x i32>",
    )
    lines = [
        f"define {sums} @{name}.{bits}({sums} %sum0, {sums} %data, {sums} %weights) {{",
        f"%narrow_data = bitcast {sums} %data to {narrow}",
        f"%narrow_weights = bitcast {sums} %weights to {narrow}",
        f"%wide_data = {widen} {narrow} %narrow_data to {wide}",
        f"%wide_weights = sext {narrow} %narrow_weights to {wide}",
        f"%products = mul {wide} %wide_data, %wide_weights",
    ]
    for step in range(depth):
        picks = ", ".join(f"i32 {depth * lane + step}" for lane in range(lanes))
        lines += [
            f"%part{step} = shufflevector {wide} %products, {wide} undef, {sums} <{picks}>",
            f"%sum{step + 1} = add {sums} %sum{step}, %part{step}",
        ]
    return "\n".join([*lines, f"ret {sums} %sum{depth}", "}"])


def emulated(library, folder):
    source = _DECLARATION.sub(_dot_product, library.get_lib().get_source())
    source = source.replace("llvm.x86.avx512.vpdp", "vpdp").replace("cascadelake", "core-avx2")
    source = source.replace("+avxvnni", "+avx2")
    (folder / "kernels.ll").write_text(source)
    kernels = tvm.runtime.load_module(str(folder / "kernels.ll"))
    graph = graph_executor.create(library.get_graph_json(), kernels, tvm.cpu())
    graph.set_input(**library.get_params())
    return graph
