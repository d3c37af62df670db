"""The free axes of a program's inputs: which there are, and which have the same length."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from calib.interface.base import Program
from calib.signature import Shape, TensorSpec

Shapes = tuple[Shape, ...]  # One for each input.


@dataclass(frozen=True)
class FreeAxes:
    """Each free axis of the `inputs` has a name, or is a sum of names such as `past + tokens`."""

    inputs: tuple[TensorSpec, ...]
    usual: Mapping[str, int]
    may_be_empty: tuple[str, ...]  # As the past of a decoder is, before its first step.

    @classmethod
    def of(cls, program: Program) -> "FreeAxes":
        """Axes that share a name are one, unless their usual lengths show that they are not."""
        usual: dict[str, int] = {}
        shapes: dict[str, list[int | str]] = {}
        axes = []
        for spec in program.inputs:
            lengths = program.shapes[spec.name]
            shapes[spec.name] = list(lengths.opt)
            for axis, name in enumerate(spec.shape or ()):
                if isinstance(name, str):
                    axes.append((name, spec.name, axis, int(lengths.opt[axis]), lengths.min[axis]))
        empty = []
        for name, source, axis, length, least in sorted(axes, key=lambda each: "+" in each[0]):
            if not (set(_parts(name)) <= usual.keys() and _length(name, usual) == length):
                if name in usual or not name.isidentifier():
                    name = f"{source}.shape[{axis}]".replace("+", "_")
                usual[name] = length
            shapes[source][axis] = name
            empty += [name] if least == 0 and name in usual else []
        inputs = (TensorSpec(x.name, x.dtype, tuple(shapes[x.name])) for x in program.inputs)
        return cls(tuple(inputs), usual, tuple(dict.fromkeys(empty)))

    @property
    def has_usual(self) -> bool:
        """Not with a past, which has another length in every call."""
        return not self.may_be_empty

    def shapes(self, lengths: Mapping[str, Any]) -> tuple[tuple[Any, ...], ...]:
        """Of the inputs. Axes that `lengths` leaves out have their usual ones."""
        known = {**self.usual, **lengths}
        return tuple(tuple(_length(x, known) for x in spec.shape or ()) for spec in self.inputs)

    def choices(self) -> list[list[str]]:
        """Which axes to leave free, best first: all of them, or else those of the batch."""
        firsts = {spec.shape[0] for spec in self.inputs if spec.shape}
        every, batch = list(self.usual), [name for name in self.usual if name in firsts]
        return [each for each in ([every] if batch == every else [every, batch]) if each]

    def other_shapes(self) -> Iterator[Shapes]:
        """Unusual ones to try a build on. A model may refuse some, so they get ever more modest."""
        for names in self.choices():
            for change in (_another, lambda n: n * 2, lambda n: max(n // 2, 1)):
                shapes = self.shapes({name: change(self.usual[name]) for name in names})
                if shapes != self.shapes({}):
                    yield shapes


def _another(length: int) -> int:
    return length - 1 if length > 3 else length + 1


def _parts(name: str) -> list[str]:
    return [part.strip() for part in name.split("+")]


def _length(size: int | str, lengths: Mapping[str, Any]) -> Any:
    return sum(lengths[part] for part in _parts(size)) if isinstance(size, str) else int(size)
