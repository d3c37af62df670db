"""Whether this interpreter has Relay, and the targets to build for. TVM is imported on use."""

import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import util
from pathlib import Path
from typing import Any

from calib import cpus
from calib.errors import BackendError, CalibError, OptionError

# Fastest first: LLVM's name for the oldest CPU of each kind.
_X86 = {"avx512-vnni": "cascadelake", "avx-vnni": "core-avx2 -mattr=+avxvnni", "avx2": "core-avx2"}
TARGETS = (*_X86, "portable")
_VNNI_CPUS = {"cascadelake", "cooperlake", "icelake-client", "icelake-server", "tigerlake"}
_VNNI_CPUS |= {"rocketlake", "sapphirerapids", "emeraldrapids", "graniterapids", "znver4", "znver5"}
_AVX512_CPUS = {"cannonlake", "skylake-avx512", "x86-64-v4"}
_AVX_VNNI_CPUS = {"alderlake", "raptorlake", "meteorlake", "arrowlake", "lunarlake", "sierraforest"}
_AVX2_CPUS = {"core-avx2", "haswell", "broadwell", "skylake", "znver1", "znver2", "znver3"}
_AVX2_CPUS |= {"x86-64-v3", *_AVX_VNNI_CPUS, *_AVX512_CPUS}
_FIRST_LLVM_WITH_AVX_VNNI = 12
# TVM tags each load and store with the bytes that it touches, so that LLVM may reorder the others.
# Some builds tag a vector access inside a loop with the bytes of one iteration, or of none. LLVM
# then drops stores that are needed, such as those that zero a kernel's sums. Which kernels suffer
# depends on their sizes and on what is fused into them, so LLVM is told to ignore every tag.
_NO_ALIAS_TAGS = "-enable-tbaa:bool=false"


class RelayError(BackendError):
    """A failure inside TVM."""

    def __init__(self, activity: str, cause: str) -> None:
        super().__init__(f"Relay cannot {activity}: {cause}")
        self.cause = cause


def has_relay() -> bool:
    """Whether the TVM of this interpreter is of the Relay generation."""
    spec = util.find_spec("tvm")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(Path(folder, "relay").is_dir() for folder in folders)


def host_target(target: str | None = None) -> Any:
    """The `tvm.target.Target` for a name or an `llvm ...` string; by default this machine's."""
    from tvm.target import Target

    text = target_text(target)
    try:
        options = dict(Target(text).export())
        options["cl-opt"] = [*options.get("cl-opt", ()), _NO_ALIAS_TAGS]
        return Target(options, host=Target(options))
    except (RuntimeError, ValueError) as error:
        raise OptionError(f"TVM cannot read the target {target!r}: {_cause(error)}") from error


def target_text(target: str | None) -> str:
    """The target as a TVM string. It always has a triple, as some builds default to a wrong one."""
    name = next(filter(runs_here, TARGETS)) if target is None else target
    if name in _X86:
        return f"llvm -mtriple={_triple('x86_64')} -mcpu={_X86[name]}"
    text = "llvm" if name == "portable" else name
    if not is_llvm(text):
        raise OptionError(
            f"unknown Relay target {name!r}; choose from {', '.join(TARGETS)}, or give 'llvm ...'"
        )
    return text if "-mtriple" in text else f"{text} -mtriple={_triple(platform.machine())}"


def is_llvm(target: str) -> bool:
    return target.split()[:1] == ["llvm"]


def runs_here(target: str | None) -> bool:
    """False for an instruction set that this CPU is known to lack."""
    if target in _X86:
        return cpus.can_run(target)
    options = dict(re.findall(r"-(mtriple|mcpu|mattr)=(\S+)", target or ""))
    cpu, features = options.get("mcpu"), options.get("mattr", "")
    if cpus.architecture(options.get("mtriple")) != cpus.architecture():
        return False
    if cpu in _VNNI_CPUS or "+avx512vnni" in features:
        return runs_here("avx512-vnni")
    if cpu in _AVX_VNNI_CPUS or "+avxvnni" in features:
        return runs_here("avx-vnni")
    return "avx512skx" in cpus.features() or not (cpu in _AVX512_CPUS or "+avx512" in features)


def is_x86(target: Any) -> bool:
    architecture = str(target.attrs.get("mtriple", platform.machine()))
    return target.kind.name == "llvm" and architecture.lower().startswith(("x86", "amd64"))


def has_vnni(target: Any) -> bool:
    """Whether Relay's 8-bit kernels for this x86 `Target` add their products in 32 bits."""
    return target.mcpu in _VNNI_CPUS or "+avx512vnni" in target.mattr


def instruction_set(target: Any) -> str:
    """Which of `TARGETS` has the best kernels that this x86 `Target` can run."""
    from tvm.target.codegen import llvm_version_major

    if has_vnni(target):
        return "avx512-vnni"
    if target.mcpu in _AVX_VNNI_CPUS or "+avxvnni" in target.mattr:
        return "avx-vnni" if llvm_version_major() >= _FIRST_LLVM_WITH_AVX_VNNI else "avx2"
    return "avx2" if target.mcpu in _AVX2_CPUS or "+avx2" in target.mattr else "portable"


@contextmanager
def explained(activity: str) -> Iterator[None]:
    """Turn whatever TVM raises, a page of C++ frames as a rule, into one `BackendError`."""
    try:
        yield
    except CalibError:
        raise
    except Exception as error:  # Relay's importer and passes raise every built-in kind.
        raise RelayError(activity, _cause(error)) from error


def _cause(error: Exception) -> str:
    last_line = str(error).strip().split("\n")[-1].strip()
    return re.sub(r"^\w+Error: (Assert fail: .*? == 0, )?", "", last_line) or type(error).__name__


def _triple(machine: str) -> str:
    return f"{machine}-{'apple-darwin' if sys.platform == 'darwin' else 'linux-gnu'}"
