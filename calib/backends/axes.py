"""The dynamic axes of a program's inputs: which there are, and which have the same length."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from calib.interface.base import Program
from calib.signature import Shape, TensorSpec

Shapes = tuple[Shape, ...]  # One for each input.


@dataclass(frozen=True)
class FreeAxes:
    """The inputs, with each dynamic axis a name or a sum of names such as `past + tokens`.

    `usual` has each name's length at the opt shapes.
    """

    inputs: tuple[TensorSpec, ...]
    usual: Mapping[str, int]
    may_be_empty: tuple[str, ...]  # Such as a decoder's KV cache, before its first step.

    @classmethod
    def of(cls, program: Program) -> "FreeAxes":
        """Name a program's dynamic axes.

        Two with one name are split if their opt lengths differ.
        """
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
        """Whether the opt shapes deserve their own code.

        Not so with a KV cache, which keeps growing.
        """
        return not self.may_be_empty

    def shapes(self, lengths: Mapping[str, Any]) -> tuple[tuple[Any, ...], ...]:
        """The inputs' shapes. Axes that `lengths` leaves out have their opt lengths."""
        known = {**self.usual, **lengths}
        return tuple(tuple(_length(x, known) for x in spec.shape or ()) for spec in self.inputs)

    def choices(self) -> list[list[str]]:
        """The sets of axes to keep dynamic, best first: all of them, or else only the batch."""
        firsts = {spec.shape[0] for spec in self.inputs if spec.shape}
        every, batch = list(self.usual), [name for name in self.usual if name in firsts]
        return [each for each in ([every] if batch == every else [every, batch]) if each]

    def other_shapes(self) -> Iterator[Shapes]:
        """Shapes other than opt to test a build on.

        There are several, as a model may refuse some.
        """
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
