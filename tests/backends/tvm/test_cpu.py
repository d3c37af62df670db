import pytest

from calib.backends.tvm import cpu
from calib.backends.tvm.cpu import NAMES, find_cpu
from calib.errors import OptionError

AVX2 = {"AVX2": True, "FMA3": True}


@pytest.mark.parametrize(
    ("flags", "model", "usable"),
    [
        ({}, False, ["portable"]),
        ({"AVX2": True}, False, ["portable"]),
        ({}, True, ["portable"]),
        (AVX2, False, ["avx2", "portable"]),
        ({**AVX2, "AVX512_SKX": True, "AVX512VNNI": False}, False, ["avx2", "portable"]),
        (AVX2, True, ["avx-vnni", "avx2", "portable"]),
        (
            {**AVX2, "AVX512_SKX": True, "AVX512VNNI": True},
            True,
            [n for n in NAMES if n != "arm-dot"],
        ),
        ({"ASIMDDP": True}, False, ["arm-dot", "portable"]),
    ],
)
def test_the_fastest_instruction_set_of_the_host_is_chosen(monkeypatch, flags, model, usable):
    monkeypatch.setattr(cpu, "CPU_FEATURES", flags)
    monkeypatch.setattr(cpu, "_host_model_has", lambda feature: model)
    assert find_cpu(None).name == usable[0]
    assert [name for name in NAMES if find_cpu(name).runs_here] == usable


@pytest.mark.parametrize(("model", "has_it"), [("alderlake", True), ("znver3", False)])
def test_avx_vnni_is_known_by_the_cpu_model(monkeypatch, model, has_it):
    monkeypatch.setattr(cpu, "CPU_FEATURES", AVX2)
    monkeypatch.setattr(cpu.codegen, "llvm_get_system_cpu", lambda: model)
    assert find_cpu("avx-vnni").runs_here == has_it


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(OptionError, match=r"'sse'.*avx512-vnni, avx-vnni, avx2, arm-dot, portable"):
        find_cpu("sse")
