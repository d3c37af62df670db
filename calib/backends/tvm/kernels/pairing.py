"""Exact 8-bit products on AVX2, by choosing which weights are added in pairs.

vpmaddubsw adds two uint8 x int8 products into 16 bits, and saturates. No input can make it do so if
the two weights sum to at most 128 in magnitude. Most pairs do. Elsewhere a lane pairs up its block
of 16 inputs in a way that suits its weights, and a byte shuffle hands it the inputs in that order.
The rare block with no safe pairing is run twice, with half its weights each time.
"""

from itertools import pairwise

import numpy as np

from calib.backends.tvm.kernels.instructions import PAIRED_DOT, Dot, vpshufb
from calib.backends.tvm.kernels.packing import pad_to_multiple
from calib.backends.tvm.kernels.panels import Lookahead, Panels, Sums, Tile, TileRows
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, load

_BLOCK = 16
_SAFE_SUM = 32767 // 255
_LANES, _DEPTH = PAIRED_DOT.lanes, PAIRED_DOT.depth
_BLOCK_STEPS = _BLOCK // _DEPTH
_VECTOR_BYTES = _LANES * _DEPTH
# Fifteen orders of a block, in which each input meets every other one once.
_ORDERS = np.array(
    [[j for i in range(_BLOCK) if i < i ^ m for j in (i, i ^ m)] for m in range(1, _BLOCK)], np.int8
)


class PairedPanels(Panels):
    """Each panel is a list of steps, and each step says where its inputs are."""

    def __init__(self, matrices: np.ndarray, dot: Dot) -> None:
        self.dot, vectors = dot, dot.vectors
        self._step_bytes = (1 + vectors) * _VECTOR_BYTES  # The shuffle's picks, then the weights.
        padded = pad_to_multiple(pad_to_multiple(matrices, 1, self.dot.width), 2, _BLOCK)
        self.length = padded.shape[2]
        self._blocks = self.length // _BLOCK
        self.panel_bytes = self._blocks * _BLOCK_STEPS * self._step_bytes
        # [panel and block, lane, vector, input]: a lane's shuffle serves every vector.
        split = padded.reshape(-1, vectors, _LANES, self._blocks, _BLOCK)
        self._weights = split.transpose(0, 3, 2, 1, 4).reshape(-1, _LANES, vectors, _BLOCK)
        self._orders = _safe_orders(self._weights)
        self._runs = np.where((self._orders < 0).any(axis=1), 2, 1)
        # Room for repeats is set by the shape, so that layers of one shape share their code.
        self._capacity = len(self._runs) * 6 // 5

    @property
    def pays(self) -> bool:
        """Whether pairing beats 16-bit products, as it does unless too many blocks run twice."""
        return bool(self._runs.sum() <= self._capacity)

    def declare(self, program: Program) -> None:
        weights = self._weights.repeat(self._runs, axis=0)
        second = self._runs.cumsum()[self._runs == 2] - 1
        weights[second - 1] //= 2
        weights[second] -= weights[second - 1]
        picks = _rearrange(weights, self._orders.clip(0).repeat(self._runs, axis=0))

        # From here on, one entry for each step. A panel's unshuffled steps come first.
        steps = np.concatenate([picks[:, :, None], weights], axis=2).view(np.int32)
        steps = steps.transpose(0, 3, 2, 1).reshape(-1, 1 + self.dot.vectors, _LANES)
        shuffled = (picks.view(np.int32) != _ORDERS[0].view(np.int32)).any(axis=1).ravel()
        source = np.arange(len(self._runs)).repeat(self._runs * _BLOCK_STEPS)
        panel, block = divmod(source, self._blocks)
        word = np.arange(len(steps)) % _BLOCK_STEPS
        offsets = block * _BLOCK + np.where(shuffled, 0, word * _DEPTH)
        loops = 2 * panel + shuffled
        order = loops.argsort(kind="stable")
        starts = np.append(0, np.bincount(loops, minlength=2 * panel[-1] + 2).cumsum())

        self._program = program
        room = self._capacity * _BLOCK_STEPS
        steps, offsets = (pad_to_multiple(part[order], 0, room) for part in (steps, offsets))
        self._steps = program.constant("steps", steps.ravel().view(np.int8))
        self._offsets = program.constant("reads", offsets.astype(np.int32))
        self._starts = program.constant("starts", starts.astype(np.int64))

    def multiply(self, inputs: Buffer, rows: TileRows, panel: Expr, ahead: Lookahead) -> Sums:
        program = self._program
        bounds = [program.let(load(self._starts, 2 * panel + i)) for i in range(3)]
        tile = Tile(program, self.dot, len(rows.starts), rows.first)
        for shuffled, (start, end) in enumerate(pairwise(bounds)):
            with program.loop("step", end - start) as count:
                step = start + count
                if ahead.distance:
                    later = ahead.offset(
                        step - bounds[0], self._blocks * _BLOCK_STEPS, self._step_bytes
                    )
                    program.prefetch(self._steps, bounds[0] * self._step_bytes + later)
                at = program.let(load(self._offsets, step))
                if shuffled:
                    picks = program.let(load(self._steps, step * self._step_bytes, _VECTOR_BYTES))
                    values = [vpshufb(load(inputs, row + at, _BLOCK), picks) for row in rows.starts]
                else:
                    values = [load(inputs, row + at, _DEPTH) for row in rows.starts]
                tile.add_products(values, self._steps, step * self._step_bytes + _VECTOR_BYTES)
        return tile.sums


def _safe_pairs(lanes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For [lane, vector, input], whether each pair of that order is safe in every vector."""
    sums = lanes[..., order[::2]].astype(np.int16) + lanes[..., order[1::2]]
    return (np.abs(sums) <= _SAFE_SUM).all(axis=1)


def _safe_orders(weights: np.ndarray) -> np.ndarray:
    """For [block, lane, vector, input], each lane's first order that cannot saturate, or -1."""
    lanes = weights.reshape(-1, *weights.shape[2:])
    chosen = np.full(len(lanes), -1)
    waiting = np.arange(len(lanes))
    for number, order in enumerate(_ORDERS):
        safe = _safe_pairs(lanes, order).all(axis=1)
        chosen[waiting[safe]] = number
        waiting, lanes = waiting[~safe], lanes[~safe]
    return chosen.reshape(weights.shape[:2])


def _rearrange(weights: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Put each lane's weights in its order, in place, and return the inputs that it must pick."""
    picks, moved = _ORDERS[orders], orders > 0
    # The first orders move inputs only within a step, so a step that was safe can stay as it was.
    safe = _safe_pairs(weights[moved], _ORDERS[0]).reshape(-1, _BLOCK_STEPS, 2).all(axis=2)
    stays = safe.repeat(_DEPTH, axis=1) & (orders[moved, None] < _DEPTH - 1)
    picks[moved] = np.where(stays, _ORDERS[0], picks[moved])
    weights[moved] = np.take_along_axis(weights[moved], picks[moved][:, None], axis=2)
    return picks
