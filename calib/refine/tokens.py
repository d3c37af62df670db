"""The inputs of dense layers as rows, one for each token or sample."""

from collections.abc import Iterable, Iterator

import numpy as np

# A few tokens, such as the first of a text, are a thousand times as large as the rest. The next
# norm shrinks their errors with them, so none counts as more than this many typical tokens.
_LOUDEST = 9.0
_ROWS_AT_ONCE = 512


def as_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


def regrouped(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same rows, along axis -2, in lots that are large enough to multiply quickly."""
    held: list[np.ndarray] = []
    for piece in pieces:
        held.append(piece)
        if sum(each.shape[-2] for each in held) >= _ROWS_AT_ONCE:
            yield np.concatenate(held, axis=-2)
            held = []
    if any(each.size for each in held):
        yield np.concatenate(held, axis=-2)


def hushing(rows: np.ndarray) -> np.ndarray:
    """A weight for each row, as a column, so that outlier tokens do not dominate the sums."""
    power = np.einsum("rc,rc->r", rows, rows)[:, None]
    most = _LOUDEST * np.median(power[power > 0]) if power.any() else 1.0
    return np.sqrt(most / np.maximum(power, most)).astype(np.float32)
