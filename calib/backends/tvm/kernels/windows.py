"""Gather the inputs under one position of a sliding window, with padding where it overhangs."""

from dataclasses import dataclass

from tvm import tirx

from calib.backends.tvm.kernels.image import Image
from calib.backends.tvm.kernels.program import Buffer, Expr, Program
from calib.backends.tvm.sizes import Size


@dataclass(frozen=True)
class Windows:
    """The positions of a window over an image, numbered by sample, then row, then column."""

    positions: tuple[Size, Size]  # Down and across one sample.
    size: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    pads: tuple[int, int]  # Top and left.
    channels: int  # Of one group.

    def locate(self, position: Expr) -> tuple[Expr, Expr, Expr]:
        height, width = self.positions
        row, column = tirx.truncdiv(position, width), tirx.truncmod(position, width)
        return tirx.truncdiv(row, height), tirx.truncmod(row, height), column

    def gather(
        self,
        program: Program,
        image: Image,
        position: Expr,
        group: Expr,
        target: Buffer,
        start: Expr,
    ) -> None:
        """Copy one window to `target[start:]`, in the order [row, column, channel]."""
        (rows, columns), (down, across), channels = self.size, self.dilations, self.channels
        sample, row, column = self.locate(position)
        top = program.let(row * self.strides[0] - self.pads[0])
        left = program.let(column * self.strides[1] - self.pads[1])
        corner = program.let(image.offset(sample, top, left) + group * channels)

        with program.when(
            image.contains(top, left, (rows - 1) * down + 1, (columns - 1) * across + 1)
        ):
            run = columns if across == 1 and channels == image.channels else 1  # Contiguous taps.
            with program.loop("y", rows) as y, program.loop("x", columns // run) as x:
                source = corner + image.offset(0, y * down, x * across)
                image.copy(target, start + (y * columns + x) * channels, source, run * channels)
        with program.otherwise(), program.loop("y", rows) as y, program.loop("x", columns) as x:
            tap = start + (y * columns + x) * channels
            with program.when(image.contains(top + y * down, left + x * across)):
                image.copy(target, tap, corner + image.offset(0, y * down, x * across), channels)
            with program.otherwise():
                image.fill(target, tap, channels)
