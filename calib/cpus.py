"""What this machine's processor can do, and how much of it this process may use."""

import os
import platform
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np

# The instruction sets that models are built for, fastest first, and the features that each needs.
INSTRUCTION_SETS = {
    "avx512-vnni": {"avx512skx", "avx512vnni"},
    "avx-vnni": {"avx2", "fma3", "avxvnni"},
    "avx2": {"avx2", "fma3"},
    "arm-dot": {"asimddp"},
    "portable": set(),
}
# The features that decide how fast 8-bit arithmetic is.
_INTEGER_FEATURES = ("avx2", "avx512bw", "avx512vnni", "avxvnni", "amxint8", "asimddp", "i8mm")
_UNKNOWN_TO_NUMPY = {"avx_vnni", "amx_int8", "i8mm"}
_CPUINFO = Path("/proc/cpuinfo")


def can_run(instruction_set: str) -> bool:
    return INSTRUCTION_SETS[instruction_set] <= features()


@cache
def features() -> frozenset[str]:
    """The features that both the processor and the operating system support, as "avx512vnni"."""
    # NumPy 2 renamed the package, and only NumPy 1.26.1 and later know the new name too.
    core = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
    by_numpy = import_module(f"{core}._multiarray_umath").__cpu_features__
    by_linux = _UNKNOWN_TO_NUMPY.intersection(_linux_says("flags|Features").split())
    names = [*filter(by_numpy.get, by_numpy), *by_linux]
    return frozenset(name.lower().replace("_", "") for name in names)


def architecture(triple: str | None = None) -> str:
    """The architecture of an LLVM triple, or else of this machine, as Linux names it."""
    machine = (triple or platform.machine()).partition("-")[0].lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cpus() -> int:
    return len(allowed_cpus())


@cache
def physical_cores() -> int:
    def core(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(cpu)

    return len(set(map(core, allowed_cpus())))


@cache
def describe_cpu() -> str:
    from cpuinfo import get_cpu_info

    # py-cpuinfo also knows the names of Arm and Apple processors, but takes over a second.
    brand = _linux_says("model name") or get_cpu_info().get("brand_raw") or architecture()
    integer = [name for name in _INTEGER_FEATURES if name in features()]
    details = [f"{usable_cpus()} usable", *integer]
    return f"{brand} ({', '.join(details)})"


def _linux_says(field: str) -> str:
    text = _CPUINFO.read_text() if _CPUINFO.exists() else ""
    found = re.search(rf"^(?:{field})\s*: (.*)", text, re.MULTILINE)
    return found[1].strip() if found else ""
