"""Running what Relay builds for each x86 target, whether or not this CPU has VNNI.

Without it, the kernels are taken as LLVM has optimised them for VNNI. That one instruction is then
spelt out, and the rest is compiled for AVX2.
"""

import re

import pytest
import tvm
from tvm.contrib import graph_executor

from calib.backends.relay import compiler
from calib.backends.relay.library import runs_here

EACH_TARGET = pytest.mark.parametrize("target", ["avx2", "avx512-vnni"])
INSTRUCTION = "llvm.x86.avx512.vpdpbusd.512"


def first_output(mod, target, folder, **inputs):
    if runs_here(target):
        graph = compiler.executor(mod, {}, target)
    else:
        graph = emulated(compiler.build(mod, {}, target), folder)
    graph.run(**inputs)
    return graph.get_output(0).numpy()


def _dot_product():
    lines = [
        "define <16 x i32> @dot(<16 x i32> %sum0, <16 x i32> %data, <16 x i32> %weights) {",
        "%data8 = bitcast <16 x i32> %data to <64 x i8>",
        "%weights8 = bitcast <16 x i32> %weights to <64 x i8>",
        "%data32 = zext <64 x i8> %data8 to <64 x i32>",
        "%weights32 = sext <64 x i8> %weights8 to <64 x i32>",
        "%products = mul <64 x i32> %data32, %weights32",
    ]
    for step in range(4):
        lanes = ", ".join(f"i32 {4 * lane + step}" for lane in range(16))
        lines += [
            f"%part{step} = shufflevector <64 x i32> %products, <64 x i32> undef,"
            f" <16 x i32> <{lanes}>",
            f"%sum{step + 1} = add <16 x i32> %sum{step}, %part{step}",
        ]
    return "\n".join([*lines, "ret <16 x i32> %sum4", "}"])


def emulated(library, folder):
    source = library.get_lib().get_source()
    source = re.sub(rf"declare .*@{INSTRUCTION}.*", _dot_product(), source)
    source = source.replace(INSTRUCTION, "dot").replace("cascadelake", "core-avx2")
    (folder / "kernels.ll").write_text(source)
    kernels = tvm.runtime.load_module(str(folder / "kernels.ll"))
    graph = graph_executor.create(library.get_graph_json(), kernels, tvm.cpu())
    graph.set_input(**library.get_params())
    return graph
