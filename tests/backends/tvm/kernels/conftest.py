"""Every instruction set that this machine has, and a stand-in for each VNNI that it lacks."""

import pytest
from tvm import tirx

from calib.backends.tvm.cpu import NAMES, Cpu, find_cpu
from calib.backends.tvm.kernels.program import cast, lanes_of


def emulated_vpdpbusd(dtype, name, sums, x, w):
    """The instruction as Intel defines it, on the very operands that the real one gets."""
    lanes = lanes_of(sums)
    assert name == f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    unsigned = cast("int32", tirx.reinterpret(f"uint8x{4 * lanes}", x))
    products = tirx.Var("products", f"int32x{4 * lanes}")
    for byte in range(4):
        sums = sums + tirx.Shuffle([products], list(range(byte, 4 * lanes, 4)))
    return tirx.Let(products, unsigned * cast("int32", w), sums)


@pytest.fixture(params=[n for n in NAMES if "vnni" in n or find_cpu(n).runs_here])
def cpu(request, monkeypatch):
    wanted = find_cpu(request.param)
    if wanted.runs_here:
        return wanted
    real = tirx.call_llvm_pure_intrin

    def intrinsic(dtype, name, *operands):
        return (emulated_vpdpbusd if "vpdpbusd" in name else real)(dtype, name, *operands)

    monkeypatch.setattr(tirx, "call_llvm_pure_intrin", intrinsic)
    return Cpu(wanted.name, find_cpu(None).target)


@pytest.fixture
def avx2():
    cpu = find_cpu("avx2")
    if not cpu.runs_here:
        pytest.skip("This CPU has no AVX2.")
    return cpu
