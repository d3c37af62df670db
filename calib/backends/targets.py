"""The CPUs that a user can build for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from calib.errors import BackendUnavailableError

if TYPE_CHECKING:
    from calib.interface.base import Program

_EXACT_SUMS = ("avx512-vnni", "avx-vnni", "arm-dot")  # These add 8-bit products in 32 bits.
CPU_TARGETS = (*_EXACT_SUMS, "avx2", "portable")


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
