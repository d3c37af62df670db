"""The generated inner loops, which can be read even for a CPU that cannot run here."""

import re

import pytest

from calib.backends.tvm.cpu import find_cpu
from calib.backends.tvm.kernels import build_kernel
from calib.backends.tvm.kernels.variants import variants
from tests.backends.tvm.kernels.reference import compile_kernel, random_layer


@pytest.mark.parametrize(
    ("name", "format", "product", "registers"),
    [
        ("avx512-vnni", "w8a8", r"vpdpbusd.*(%zmm\d+)", 14),
        ("avx512-vnni", "float", r"vfmadd231ps.*(%zmm\d+)", 14),
        ("avx-vnni", "w8a8", r"\{vex\}\s+vpdpbusd.*(%ymm\d+)", 12),
        ("avx2", "float", r"vfmadd231ps.*(%ymm\d+)", 12),
        ("avx512-vnni", "w8a16", r"vpdpwssd.*(%zmm\d+)", 14),
        ("avx2", "w8", r"vfmadd231ps.*(%ymm\d+)", 12),
    ],
)
def test_the_inner_loop_keeps_its_sums_in_registers(name, format, product, registers):
    cpu = find_cpu(name)
    layer = random_layer((1, 14, 15, 1024), 512, format=format)
    assert_sums_in_registers(build_kernel(layer, cpu), cpu, product, registers)


@pytest.mark.parametrize(("variant", "registers"), [("dense", 6), ("paired", 10), ("plain", 12)])
def test_so_does_each_of_avx2s_integer_kernels(variant, registers):
    cpu = find_cpu("avx2")
    found = variants(random_layer((1, 14, 15, 1024), 512), cpu)
    [kernel] = [each.build() for each in found if each.name.startswith(variant)]
    assert_sums_in_registers(kernel, cpu, r"vpaddd.*(%ymm\d+)", registers)


def assert_sums_in_registers(kernel, cpu, product, registers):
    assembly = compile_kernel(kernel, cpu).inspect_source("asm")
    loops = re.findall(r"^(\.?LBB\w+):((?:(?!^\.?LBB).)*?)\tj\w+\t\1$", assembly, re.M | re.S)
    inner = max((body for _, body in loops), key=lambda body: len(re.findall(product, body)))
    assert len(set(re.findall(product, inner))) == registers
    assert not re.search(r"\(%rsp\)|mm\d+, [^%\n]*\(", inner), "a spill or a store"
