import sys

import pytest

from calib import cpus

AVX2 = {"AVX2": True, "FMA3": True}
AVX512 = {**AVX2, "AVX512BW": True, "AVX512_SKX": True}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Stands in for what NumPy and Linux say of the processor."""

    def pretend(by_numpy, cpuinfo):
        cpus.features()  # Imports NumPy's module, under the name that this NumPy has for it.
        for name in ("numpy.core._multiarray_umath", "numpy._core._multiarray_umath"):
            if name in sys.modules:
                monkeypatch.setitem(vars(sys.modules[name]), "__cpu_features__", by_numpy)
        (tmp_path / "cpuinfo").write_text(cpuinfo)
        monkeypatch.setattr(cpus, "_CPUINFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(cpus, "features", cpus.features.__wrapped__)

    return pretend


@pytest.mark.parametrize(
    ("by_numpy", "cpuinfo", "usable"),
    [
        ({}, "", ""),
        ({"AVX2": True}, "", ""),
        ({}, "flags\t\t: avx2 fma avx_vnni", ""),
        (AVX2, "vmx flags\t: avx_vnni\nflags\t\t: avx2 fma", "avx2"),
        ({**AVX512, "AVX512VNNI": False}, "", "avx2"),
        (AVX2, "flags\t\t: avx2 fma avx_vnni", "avx-vnni avx2"),
        ({**AVX512, "AVX512VNNI": True}, "flags\t\t: avx_vnni", "avx512-vnni avx-vnni avx2"),
        ({"ASIMDDP": True}, "Features\t: fp asimd asimddp", "arm-dot"),
    ],
)
def test_the_instruction_sets_of_a_machine_are_found(machine, by_numpy, cpuinfo, usable):
    machine(by_numpy, cpuinfo)
    assert list(filter(cpus.can_run, cpus.INSTRUCTION_SETS)) == [*usable.split(), "portable"]


def test_a_processor_is_described_by_its_name_and_integer_features(machine):
    machine(AVX512, "model\t\t: 143\nmodel name\t: Xeon 8488C\nflags\t\t: sse amx_int8\n")
    described = f"Xeon 8488C ({cpus.usable_cpus()} usable, avx2, avx512bw, amxint8)"
    assert cpus.describe_cpu.__wrapped__() == described
