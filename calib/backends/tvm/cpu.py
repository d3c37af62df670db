"""The instruction sets that kernels can be built for, and which of them this machine has."""

import platform
from dataclasses import dataclass

from numpy._core._multiarray_umath import __cpu_features__
from tvm.target import Target, codegen

from calib.errors import OptionError

# Fastest first. Each names the oldest CPU of its kind, so that a library runs on all later ones.
_LLVM_OPTIONS: dict[str, dict[str, object]] = {
    "avx512-vnni": {"mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]},
    "avx-vnni": {"mcpu": "x86-64-v3", "mattr": ["+avxvnni"]},
    "avx2": {"mcpu": "x86-64-v3"},
    "portable": {},
}
NAMES = tuple(_LLVM_OPTIONS)


@dataclass(frozen=True)
class Cpu:
    """An instruction set, and the TVM target that generates code for it."""

    name: str
    target: Target

    @property
    def runs_here(self) -> bool:
        return _host_has(self.name)


def find_cpu(target: str | None = None) -> Cpu:
    """The instruction set of that name, or the fastest that this machine has."""
    name = next(filter(_host_has, NAMES)) if target is None else target
    if name not in NAMES:
        raise OptionError(f"Unknown TVM target {name!r}. Choose from: {', '.join(NAMES)}.")
    options = {"kind": "llvm", "mtriple": codegen.llvm_get_system_triple(), **_LLVM_OPTIONS[name]}
    if name != "portable" and platform.machine().lower() not in ("x86_64", "amd64"):
        options["mtriple"] = "x86_64-linux-gnu"
    return Cpu(name, Target(options))


def _host_has(name: str) -> bool:
    # NumPy asks the processor and the operating system; LLVM only knows what a model should have.
    avx2 = all(__cpu_features__.get(flag) for flag in ("AVX2", "FMA3"))
    if name == "avx512-vnni":
        return all(__cpu_features__.get(flag) for flag in ("AVX512_SKX", "AVX512VNNI"))
    if name == "avx-vnni":
        return avx2 and _host_model_has("avxvnni")  # NumPy does not report this one.
    return avx2 or name == "portable"


def _host_model_has(feature: str) -> bool:
    model = Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    return bool(codegen.llvm_cpu_has_features(feature, model))
