"""The CPUs that a user can build for, and which backend is told of the choice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from calib.errors import BackendUnavailableError, OptionError

if TYPE_CHECKING:
    from calib.backends.base import Backend, Program

_EXACT_SUMS = ("avx512-vnni", "avx-vnni", "arm-dot")  # These add 8-bit products in 32 bits.
CPU_TARGETS = (*_EXACT_SUMS, "avx2", "portable")


def check_target(backends: Sequence[Backend], target: str | None) -> None:
    """Refuse a target that means nothing to any of these backends."""
    if target is None or any(backend.knows(target) for backend in backends):
        return
    known = dict.fromkeys(name for backend in backends for name in backend.targets or ())
    remedy = f"choose from {', '.join(known)}" if known else "leave it out"
    names = " or ".join(dict.fromkeys(backend.name for backend in backends))
    raise OptionError(f"unknown target {target!r} for {names}; {remedy}")


def needs_paired_weights(target: str | None) -> bool:
    """Whether a file for this target may meet a CPU that adds 8-bit products in 16 bits."""
    return target not in _EXACT_SUMS


def require_exact_sums(program: Program, saturates_here: Callable[[], bool]) -> None:
    """Refuse to run weights that were chosen for a better CPU than this one."""
    is_wide = program.precision == "int8" and not needs_paired_weights(program.target)
    if is_wide and saturates_here():
        raise BackendUnavailableError(
            f"this CPU has no VNNI, so the sums of a model for target {program.target!r} would "
            "overflow; leave the target out, or save the model and run it elsewhere"
        )
