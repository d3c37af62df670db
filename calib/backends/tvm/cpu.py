"""The instruction sets that kernels can be built for, and which of them this machine has."""

import platform
from dataclasses import dataclass
from typing import NamedTuple

from tvm.target import Target, codegen

from calib.backends.processor import CPU_FEATURES
from calib.errors import OptionError


class _InstructionSet(NamedTuple):
    architecture: str | None
    llvm: dict[str, object]  # The oldest CPU of its kind, so that a library runs on all later ones.
    features: tuple[str, ...]  # As NumPy names them.
    test: str  # The same question in C++.


def _supports(*features: str) -> str:
    return " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in features)


_AVX2 = _supports("avx2", "fma")
# Fastest first.
_SETS = {
    "avx512-vnni": _InstructionSet(
        "x86_64",
        {"mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]},
        ("AVX512_SKX", "AVX512VNNI"),
        _supports("avx512vnni", "avx512bw", "avx512dq", "avx512vl"),
    ),
    "avx-vnni": _InstructionSet(
        "x86_64",
        {"mcpu": "x86-64-v3", "mattr": ["+avxvnni"]},
        ("AVX2", "FMA3"),
        f"{_AVX2} && has_avx_vnni()",
    ),
    "avx2": _InstructionSet("x86_64", {"mcpu": "x86-64-v3"}, ("AVX2", "FMA3"), _AVX2),
    "arm-dot": _InstructionSet(
        "aarch64", {"mattr": ["+neon", "+dotprod"]}, ("ASIMDDP",), "has_arm_dot()"
    ),
    "portable": _InstructionSet(None, {}, (), "true"),
}
NAMES = tuple(_SETS)
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


@dataclass(frozen=True)
class Cpu:
    """An instruction set, and the TVM target that generates code for it."""

    name: str
    target: Target

    @property
    def runs_here(self) -> bool:
        return _host_has(self.name)

    @property
    def test(self) -> str:
        """A C++ expression that says whether the running CPU has the instructions."""
        return _SETS[self.name].test

    @property
    def triple(self) -> str:
        return str(self.target.attrs["mtriple"])

    @property
    def is_foreign(self) -> bool:
        """Whether it belongs to another architecture than this machine's."""
        return self.triple != codegen.llvm_get_system_triple()


def find_cpu(target: str | None = None) -> Cpu:
    """The instruction set of that name, or the fastest that this machine has."""
    name = next(filter(_host_has, NAMES)) if target is None else target
    if name not in NAMES:
        raise OptionError(f"Unknown TVM target {name!r}. Choose from: {', '.join(NAMES)}.")
    wanted, machine = _SETS[name], platform.machine().lower()
    is_native = wanted.architecture in (None, _ARCHITECTURES.get(machine, machine))
    triple = codegen.llvm_get_system_triple() if is_native else f"{wanted.architecture}-linux-gnu"
    return Cpu(name, Target({"kind": "llvm", "mtriple": triple, **wanted.llvm}))


def _host_has(name: str) -> bool:
    has_features = all(map(CPU_FEATURES.get, _SETS[name].features))
    # NumPy does not report this one, and LLVM only knows what a model should have.
    return has_features and (name != "avx-vnni" or _host_model_has("avxvnni"))


def _host_model_has(feature: str) -> bool:
    model = Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    return bool(codegen.llvm_cpu_has_features(feature, model))
