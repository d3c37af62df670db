"""Exact 8-bit products on AVX2.

vpmaddubsw adds two products in 16 bits, and saturates. No input can make it do so if the two
weights sum to at most 128 in magnitude, as most do. A vector of weights that holds any other pair
is halved, and a list of repeats supplies the other half.
"""

import numpy as np

from calib.backends.relay.kernels.instructions import PAIRED_DOT, VECTORS
from calib.backends.relay.kernels.products import Tile
from calib.backends.relay.kernels.program import Buffer, Expr, Program, load, reinterpret

_SAFE_SUM = 32767 // 255
_MOST_REPEATED = 0.25  # Beyond this share of the vectors, 16-bit products are faster.
_LANES = PAIRED_DOT.lanes


def split(panels: np.ndarray) -> list[np.ndarray] | None:
    """The safe panels, the repeats, and where those of each vector of each panel begin.

    A repeat is the number of its step, and then a word of weights for each lane.
    """
    # [panel, vector, step, weight]
    vectors = panels.reshape(-1, panels.shape[2], VECTORS, 4 * _LANES).swapaxes(1, 2).copy()
    sums = vectors[..., ::2].astype(np.int16) + vectors[..., 1::2]
    unsafe = (np.abs(sums) > _SAFE_SUM).any(axis=-1)
    # The room depends only on the shape, so that layers of one shape share their code.
    repeats = np.zeros((int(unsafe.size * _MOST_REPEATED) + 1, 1 + _LANES), np.int32)
    if (count := unsafe.sum()) >= len(repeats):
        return None
    halves = vectors[unsafe] // 2
    vectors[unsafe] -= halves
    repeats[:count] = np.column_stack([unsafe.nonzero()[-1], halves.view(np.int32)])
    bounds = np.append(0, unsafe.sum(axis=-1).cumsum()).astype(np.int32)
    return [vectors.swapaxes(1, 2).reshape(panels.shape), repeats, bounds]


def add_repeats(program: Program, tile: Tile, panel: Expr, repeats: Buffer, bounds: Buffer) -> None:
    for vector in range(VECTORS):
        first, end = (program.named(load(bounds, panel * VECTORS + vector + i)) for i in (0, 1))
        with program.loop(end - first, "repeat") as repeat:
            start = (first + repeat) * (1 + _LANES)
            weights = reinterpret(f"int8x{4 * _LANES}", load(repeats, start + 1, _LANES))
            tile.add_step(program.named(load(repeats, start)), {vector: weights})
