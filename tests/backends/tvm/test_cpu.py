import pytest
from tvm.target import Target

from calib import cpus
from calib.backends.tvm.cpu import NAMES, Cpu, find_cpu
from calib.errors import OptionError


def test_the_fastest_instruction_set_of_the_host_is_chosen(monkeypatch):
    monkeypatch.setattr(cpus, "features", lambda: {"avx2", "fma3", "avxvnni"})
    assert find_cpu(None).name == "avx-vnni"
    assert [name for name in NAMES if find_cpu(name).runs_here] == ["avx-vnni", "avx2", "portable"]


def test_a_tvm_target_gets_the_fastest_kernels_that_it_allows():
    assert tuple(find_cpu(find_cpu(name).target).name for name in NAMES) == NAMES
    target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"})
    assert find_cpu(target) == Cpu("avx2", target)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(OptionError, match=r"'sse'.*avx512-vnni, avx-vnni, avx2, arm-dot, portable"):
        find_cpu("sse")
