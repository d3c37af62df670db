"""Which input shapes one library is built for."""

from dataclasses import dataclass, replace

from calib.backends.axes import FreeAxes
from calib.interface.base import Program
from calib.signature import TensorSpec

REFUSAL = "this library takes only"  # How the error for other shapes begins.


@dataclass(frozen=True)
class Coverage:
    """The axes that a library keeps dynamic. Its `repr` goes into the cache's key."""

    axes: FreeAxes
    free: tuple[str, ...] = ()  # The other axes keep their opt lengths.
    is_specialised: bool = True  # Whether the opt shapes have code of their own.

    @classmethod
    def usual(cls, program: Program) -> "Coverage":
        return cls(replace(FreeAxes.of(program), may_be_empty=()))

    @classmethod
    def choices(cls, program: Program) -> list["Coverage"]:
        """The coverages with dynamic axes, widest first. A graph may not allow them all."""
        axes = FreeAxes.of(program)
        return [cls(axes, tuple(free), axes.has_usual) for free in axes.choices()]

    @classmethod
    def first(cls, program: Program) -> "Coverage":
        """What `open` builds at once."""
        return cls.usual(program) if FreeAxes.of(program).has_usual else cls.choices(program)[0]

    @property
    def usual_inputs(self) -> list[TensorSpec]:
        pairs = zip(self.axes.inputs, self.axes.shapes({}), strict=True)
        return [replace(spec, shape=shape) for spec, shape in pairs]
