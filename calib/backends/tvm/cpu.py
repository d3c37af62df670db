"""The instruction sets that kernels can be built for, as TVM targets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tvm.target import Target, codegen

from calib import cpus
from calib.errors import OptionError


class _InstructionSet(NamedTuple):
    architecture: str | None
    llvm: dict[str, object]  # The oldest CPU of its kind, so that a library runs on all later ones.
    features: tuple[str, ...]  # Those that the kernels use, as LLVM names them.
    test: str  # Asks in C++ whether the running CPU has it.


def _supports(*features: str) -> str:
    return " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in features)


_AVX2, _AVX512 = ("avx2", "fma"), ("avx512vnni", "avx512bw", "avx512dq", "avx512vl")
_SETS = {
    "avx512-vnni": _InstructionSet(
        "x86_64",
        {"mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]},
        _AVX512,
        _supports(*_AVX512),
    ),
    "avx-vnni": _InstructionSet(
        "x86_64",
        {"mcpu": "x86-64-v3", "mattr": ["+avxvnni"]},
        (*_AVX2, "avxvnni"),
        f"{_supports(*_AVX2)} && has_avx_vnni()",
    ),
    "avx2": _InstructionSet("x86_64", {"mcpu": "x86-64-v3"}, _AVX2, _supports(*_AVX2)),
    "arm-dot": _InstructionSet(
        "aarch64", {"mattr": ["+neon", "+dotprod"]}, ("dotprod",), "has_arm_dot()"
    ),
    "portable": _InstructionSet(None, {}, (), "true"),
}
NAMES = tuple(cpus.INSTRUCTION_SETS)


@dataclass(frozen=True)
class Cpu:
    """An instruction set, and the TVM target that generates code for it."""

    name: str
    target: Target
    # The variant of kernel that tuning found fastest, by the form of the layer.
    choices: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def runs_here(self) -> bool:
        return cpus.can_run(self.name)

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


def find_cpu(target: str | Target | None = None) -> Cpu:
    """The instruction set of that name, or the fastest that the TVM target or this machine has."""
    if isinstance(target, Target) and target.kind.name == "llvm":
        has = partial(codegen.llvm_cpu_has_features, target=target)
        return Cpu(next(name for name in NAMES if all(map(has, _SETS[name].features))), target)
    name = next(filter(cpus.can_run, NAMES)) if target is None else str(target)
    if name not in NAMES:
        raise OptionError(f"Unknown TVM target {name!r}. Choose from: {', '.join(NAMES)}.")
    wanted = _SETS[name]
    is_native = wanted.architecture in (None, cpus.architecture())
    triple = codegen.llvm_get_system_triple() if is_native else f"{wanted.architecture}-linux-gnu"
    return Cpu(name, Target({"kind": "llvm", "mtriple": triple, **wanted.llvm}))
