"""A profile's rows, and the table that they print as."""

from collections.abc import Iterable
from typing import NamedTuple


class Roofline(NamedTuple):
    """A kernel's work, and the least time in which this machine could compute it, and move it."""

    multiply_adds: int = 0
    bytes: int = 0  # Read and written, weights included.
    products: str = ""  # The type of the multiply-adds.
    compute_ms: float = 0.0
    memory_ms: float = 0.0

    @property
    def milliseconds(self) -> float:
        return max(self.compute_ms, self.memory_ms)

    @property
    def limit(self) -> str:
        """`"memory"`, or the type of the multiply-adds."""
        return self.products if self.compute_ms > self.memory_ms else "memory"


class _Timed(NamedTuple):
    name: str
    milliseconds: float


class KernelTime(_Timed):
    """One call of a kernel. It unpacks as `name, milliseconds`."""

    roofline: Roofline

    def __new__(
        cls, name: str, milliseconds: float, roofline: Roofline | None = None
    ) -> "KernelTime":
        row = super().__new__(cls, name, milliseconds)
        row.roofline = roofline or Roofline()
        return row

    @property
    def share(self) -> float:
        """Of the roofline's speed: 1 at best."""
        return self.roofline.milliseconds / self.milliseconds if self.milliseconds else 0.0

    @property
    def lost_ms(self) -> float:
        """The distance from the roofline."""
        return self.milliseconds - self.roofline.milliseconds


class Profile(list[KernelTime]):
    """The kernels in the order that they run. It prints as a table, largest distance first."""

    def __init__(self, kernels: Iterable[KernelTime], between_ms: float) -> None:
        super().__init__(kernels)
        self.between_ms = between_ms  # The rest of a run: copying inputs, and the VM's own work.

    @property
    def milliseconds(self) -> float:
        return sum(kernel.milliseconds for kernel in self) + self.between_ms

    @property
    def roofline_ms(self) -> float:
        """What a run would take with every kernel at its roofline."""
        return sum(kernel.roofline.milliseconds for kernel in self)

    @property
    def share(self) -> float:
        return self.roofline_ms / self.milliseconds

    def __str__(self) -> str:
        lines: list[tuple[str, ...]] = [
            ("Lost ms", "ms", "Roofline", "Share", "Limit", "MMAC", "MB", "Kernel")
        ]
        for kernel in sorted(self, key=lambda kernel: -kernel.lost_ms):
            roofline = kernel.roofline
            work = (f"{amount / 1e6:.2f}" for amount in (roofline.multiply_adds, roofline.bytes))
            times = _times(kernel.milliseconds, roofline.milliseconds)
            lines.append((*times, roofline.limit, *work, kernel.name))
        lines.append((*_times(self.between_ms, 0), "", "", "", "(between kernels)"))
        lines.append((*_times(self.milliseconds, self.roofline_ms), "", "", "", "(total)"))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([*map(str.rjust, cells, widths), name]) for *cells, name in lines
        )


def _times(taken: float, least: float) -> tuple[str, ...]:
    return f"{taken - least:.3f}", f"{taken:.3f}", f"{least:.3f}", f"{least / (taken or 1):.0%}"
