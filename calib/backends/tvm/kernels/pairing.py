"""Exact 8-bit products on AVX2, by choosing which weights are added in pairs.

vpmaddubsw adds two uint8 x int8 products into 16 bits, and saturates. No input can make it do so if
the two weights sum to at most 128 in magnitude. Most pairs do. So each lane pairs up a block of 16
inputs in a way that suits its own weights, and a byte shuffle hands it the inputs in that order.
The rare block with no safe pairing is run twice, with half its weights each time.
"""

import numpy as np

from calib.backends.tvm.kernels.instructions import PAIRED_DOT, VECTORS, vpshufb
from calib.backends.tvm.kernels.packing import pad_to_multiple
from calib.backends.tvm.kernels.panels import Lookahead, Sums, Tile
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, load

_BLOCK = 16
_SAFE_SUM = 32767 // 255
_LANES, _DEPTH = PAIRED_DOT.lanes, PAIRED_DOT.depth
_BLOCK_STEPS = _BLOCK // _DEPTH
_VECTOR_BYTES = _LANES * _DEPTH
_STEP_BYTES = (1 + VECTORS) * _VECTOR_BYTES  # The shuffle's picks, then the weights.
# Fifteen orders of a block, in which each input meets every other one once.
_ORDERS = np.array(
    [[j for i in range(_BLOCK) if i < i ^ m for j in (i, i ^ m)] for m in range(1, _BLOCK)], np.int8
)


class PairedPanels:
    """Each panel is a list of steps, and each step names its block of inputs."""

    dot = PAIRED_DOT

    def __init__(self, matrices: np.ndarray) -> None:
        padded = pad_to_multiple(pad_to_multiple(matrices, 1, self.dot.width), 2, _BLOCK)
        self.length = padded.shape[2]
        self._blocks = self.length // _BLOCK
        self.panel_bytes = self._blocks * _BLOCK_STEPS * _STEP_BYTES
        # [panel and block, lane, vector, input]: a lane's shuffle serves both vectors.
        split = padded.reshape(-1, VECTORS, _LANES, self._blocks, _BLOCK)
        self._weights = split.transpose(0, 3, 2, 1, 4).reshape(-1, _LANES, VECTORS, _BLOCK)
        self._orders = _safe_orders(self._weights)
        self._runs = np.where((self._orders < 0).any(axis=1), 2, 1)
        # Room for repeats is set by the shape, so that layers of one shape share their code.
        self._capacity = len(self._runs) * 6 // 5

    @property
    def pays(self) -> bool:
        """With more repeats than there is room for, 16-bit products are as fast."""
        return bool(self._runs.sum() <= self._capacity)

    def declare(self, program: Program) -> None:
        ends = self._runs.cumsum()
        weights = self._weights.repeat(self._runs, axis=0)
        second = ends[self._runs == 2] - 1
        weights[second - 1] //= 2
        weights[second] -= weights[second - 1]

        orders = self._orders.clip(0).repeat(self._runs, axis=0)
        moved = orders > 0
        weights[moved] = np.take_along_axis(weights[moved], _ORDERS[orders[moved], None], axis=2)
        steps = np.concatenate([_ORDERS[orders][:, :, None], weights], axis=2)
        steps = steps.reshape(-1, _LANES, 1 + VECTORS, _BLOCK_STEPS, _DEPTH).transpose(
            0, 3, 2, 1, 4
        )
        blocks = (np.arange(len(self._runs)) % self._blocks * _BLOCK).repeat(self._runs)
        offsets = pad_to_multiple(blocks, 0, self._capacity).repeat(_BLOCK_STEPS)
        starts = np.append(0, ends[self._blocks - 1 :: self._blocks]) * _BLOCK_STEPS

        self._program = program
        self._steps = program.constant("steps", pad_to_multiple(steps, 0, self._capacity))
        self._offsets = program.constant("blocks", offsets.astype(np.int32))
        self._starts = program.constant("starts", starts.astype(np.int64))

    def multiply(self, inputs: Buffer, rows: list[Expr], panel: Expr, ahead: Lookahead) -> Sums:
        program = self._program
        first = program.let(load(self._starts, panel))
        tile = Tile(program, self.dot, len(rows))
        with program.loop("step", load(self._starts, panel + 1) - first) as step:
            if ahead.distance:
                later = ahead.offset(step, self._blocks * _BLOCK_STEPS, _STEP_BYTES)
                program.prefetch(self._steps, first * _STEP_BYTES + later)
            start = (first + step) * _STEP_BYTES
            block = program.let(load(self._offsets, first + step))
            picks = program.let(load(self._steps, start, _VECTOR_BYTES))
            values = [vpshufb(load(inputs, row + block, _BLOCK), picks) for row in rows]
            tile.add_products(values, self._steps, start + _VECTOR_BYTES)
        return tile.sums


def _safe_orders(weights: np.ndarray) -> np.ndarray:
    """For [block, lane, vector, input], each lane's first order that cannot saturate, or -1."""
    lanes = weights.reshape(-1, VECTORS, _BLOCK)
    chosen = np.full(len(lanes), -1)
    waiting = np.arange(len(lanes))
    for number, order in enumerate(_ORDERS):
        sums = lanes[..., order[::2]].astype(np.int16) + lanes[..., order[1::2]]
        safe = (np.abs(sums) <= _SAFE_SUM).all(axis=(1, 2))
        chosen[waiting[safe]] = number
        waiting, lanes = waiting[~safe], lanes[~safe]
    return chosen.reshape(weights.shape[:2])
