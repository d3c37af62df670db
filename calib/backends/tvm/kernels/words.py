"""The memory layout of quantized matrices, shared by prompts, single tokens and tables.

A 32-bit word holds four 8-bit or eight 4-bit weights of one output. The words of a panel's outputs
stand side by side, so a vector of them has a lane for each output, whatever it is multiplied by.
"""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.functions import number
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.packing import pad_to_multiple
from calib.backends.tvm.kernels.program import Expr, Program, cast, lanes_of, load, vector_type

BLOCK_MULTIPLE = 8  # A word never holds weights of two blocks.
_ROW_MULTIPLE = 32
_NIBBLE_OFFSET = 8  # 4-bit weights are stored from 0 to 15.


@dataclass(frozen=True)
class Blocks:
    """The scales of 4-bit weights."""

    size: int  # A multiple of `BLOCK_MULTIPLE`. The last block may be short.
    scales: np.ndarray  # [output, block]


class Words:
    """A matrix [output, input] among a kernel's constants: 4 bits if it has blocks, else 8."""

    def __init__(
        self, program: Program, levels: np.ndarray, blocks: Blocks | None, width: int
    ) -> None:
        self.width, self.has_blocks = width, blocks is not None
        self.per_word = 8 if blocks else 4
        padded = pad_to_multiple(levels, 1, blocks.size if blocks else _ROW_MULTIPLE)
        self.length = padded.shape[1]
        self.block = blocks.size if blocks else self.length
        self.count = self.length // self.per_word  # Words per output.
        if blocks:
            halves = (padded + _NIBBLE_OFFSET).view(np.uint8).reshape(len(padded), -1, 2, 4)
            padded = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(padded), -1)
        words = np.ascontiguousarray(padded).view(np.int32)
        self.buffer = program.constant("weights", _by_panel(words, width))
        if blocks:
            self._scales = program.constant("scales", _by_panel(_narrowed(blocks.scales), width))

    def index(self, panel: Expr, word: Expr, lane: Expr = 0) -> Expr:
        return (panel * self.count + word) * self.width + lane

    def scales(self, panel: Expr, block: Expr, lane: Expr, lanes: int) -> Expr:
        start = (panel * (self.length // self.block) + block) * self.width + lane
        stored = load(self._scales, start, lanes)
        if str(stored.ty.dtype).startswith("float32"):
            return stored
        bits = cast("int32", stored) << number(16, lanes, "int32")
        return tirx.reinterpret(vector_type("float32", lanes), bits)

    def shift_of(self, position: int) -> int:
        """The bit at which the weight at this position starts in its word."""
        return 8 * (position % 4) + 4 * (position // 4)

    def level(self, words: Expr, shift: Expr) -> Expr:
        """The weight at this bit of each word, as int32."""
        lanes, bits = lanes_of(words), 32 // self.per_word
        if self.has_blocks:
            words = words ^ number(0x88888888 - 2**32, lanes, "int32")
        rest = number(32 - bits, lanes, "int32")
        return (words << (rest - shift)) >> rest

    def steps(self, words: Expr, dot: Dot) -> list[Expr]:
        """A vector of words as the weights of consecutive steps of the dot product.

        For steps of two inputs, those of a word must come in the order 0, 2, 1, 3.
        """
        lanes = lanes_of(words)
        if dot.depth == 1:
            shifts = (number(self.shift_of(i), lanes, "int32") for i in range(self.per_word))
            return [cast(dot.weight_type, self.level(words, shift)) for shift in shifts]
        if dot.depth == 2:
            pairs = tirx.reinterpret(vector_type("int16", 2 * lanes), words)
            byte = number(8, 2 * lanes, "int16")
            return [(pairs << byte) >> byte, pairs >> byte]
        as_bytes = vector_type("int8", 4 * lanes)
        if not self.has_blocks:
            return [tirx.reinterpret(as_bytes, words)]
        mask, offset = number(0x0F0F0F0F, lanes, "int32"), number(_NIBBLE_OFFSET, 4 * lanes, "int8")
        halves = (words, words >> number(4, lanes, "int32"))
        return [tirx.reinterpret(as_bytes, half & mask) - offset for half in halves]


def _by_panel(matrix: np.ndarray, width: int) -> np.ndarray:
    """[output, column] to [panel, column, output in the panel]."""
    return pad_to_multiple(matrix, 0, width).reshape(-1, width, matrix.shape[1]).swapaxes(1, 2)


def _narrowed(scales: np.ndarray) -> np.ndarray:
    """The scales as bfloat16 bits if that loses nothing, and otherwise as float32."""
    bits = np.ascontiguousarray(scales, np.float32).view(np.uint32)
    return bits.view(np.float32) if (bits & 0xFFFF).any() else (bits >> 16).astype(np.uint16)
