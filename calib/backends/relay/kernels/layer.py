"""The description of a kernel. It holds no weight or scale, so equal layers compile once."""

from dataclasses import dataclass
from typing import Any

# An operator of the epilogue, the type of its result, and the earlier steps that it reads.
# `sums` reads nothing. `constant` and `tensor` give the number of a row or an operand instead.
Step = tuple[Any, ...]


@dataclass(frozen=True)
class Layer:
    """A 2-D convolution with the channels last. A dense layer is a 1x1 one, on one row."""

    input_shape: tuple[int, ...]
    channels: int  # Of the output.
    window: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)  # Top, left, bottom, right.
    groups: int = 1
    padding_value: int = 0  # As an unsigned input: signed ones are read plus 128.
    instruction_set: str = "portable"
    method: str = "direct"
    epilogue: tuple[Step, ...] = ()
    result_shape: tuple[int, ...] = ()  # The output's, or what the epilogue reshapes it to.

    @property
    def spans(self) -> tuple[int, ...]:
        """How many rows and columns of the input one window covers."""
        return tuple((self.window[axis] - 1) * self.dilations[axis] + 1 for axis in (0, 1))

    @property
    def output_shape(self) -> tuple[int, ...]:
        padded = [self.input_shape[1 + axis] + sum(self.pads[axis::2]) for axis in (0, 1)]
        sizes = [(padded[axis] - self.spans[axis]) // self.strides[axis] + 1 for axis in (0, 1)]
        return (self.input_shape[0], *sizes, self.channels)

    @property
    def pixels(self) -> int:
        batch, height, width, _ = self.output_shape
        return batch * height * width

    @property
    def group_inputs(self) -> int:
        return self.input_shape[3] // self.groups
