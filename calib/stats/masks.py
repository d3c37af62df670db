"""Finding inputs that look like a padding mask, and making synthetic batches to test them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from calib.data import Batch
from calib.data.batch import declared_axes, is_named, sample_axes
from calib.signature import TensorSpec

MASKED = -1e4  # A mask that is added to attention's scores has this or less for padding.
_WORDS = 64


@dataclass(frozen=True)
class Mask:
    """One way to read an input as a mask. Conventions differ on whether 1 marks real tokens."""

    position: int  # Its index among the inputs.
    axes: tuple[int, int]  # The sample axis and the token axis.
    shown: float
    hidden: float

    def real(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """[samples, tokens], true for the tokens that are not padding."""
        values = np.moveaxis(inputs[self.position], self.axes, (0, 1))
        real = values > MASKED if self.hidden == MASKED else values != self.hidden
        return np.asarray(real.any(axis=tuple(range(2, real.ndim))))


def possible_masks(batch: Batch, specs: Sequence[TensorSpec]) -> Iterator[Mask]:
    """Every reading as a mask of the inputs that have one flag per token of another input."""
    for position, (values, spec, sample_axis) in enumerate(
        zip(batch.inputs, specs, declared_axes(specs), strict=True)
    ):
        sample_axis, declared = sample_axis or 0, spec.shape or values.shape
        others = [axis for axis, size in enumerate(declared) if size != 1 and axis != sample_axis]
        if len(specs) < 2 or len(others) != 1 or values.dtype.kind not in "biuf":
            continue
        for shown, hidden in ((1, 0), (0, 1), (0, MASKED)):
            if hidden == MASKED and values.dtype.kind != "f":
                continue
            is_hidden = values <= MASKED if hidden == MASKED else values == hidden
            if not is_hidden.all() and (is_hidden | (values == shown)).all():
                mask = Mask(position, (sample_axis, others[0]), shown, hidden)
                if _token_inputs(mask, batch, specs):
                    yield mask


class Sentences:
    """Makes batches of any length out of the real tokens of one batch."""

    def __init__(self, mask: Mask, batch: Batch, specs: Sequence[TensorSpec]) -> None:
        self._mask, self._inputs = mask, batch.inputs
        self._sample_axes = sample_axes(batch, specs)
        self._axes, real = _token_inputs(mask, batch, specs), mask.real(batch.inputs)
        self._words: dict[int, np.ndarray] = {}
        for position, axes in self._axes.items():
            tokens = np.moveaxis(batch.inputs[position], axes, (0, 1))
            if tokens.dtype.kind == "f":  # Add noise, so that all feature vectors differ.
                words = tokens[real][:_WORDS]
                noise = np.random.default_rng(0).uniform(0, 1, (_WORDS, *words.shape[1:]))
                words = np.resize(words, noise.shape) + noise * (words.std() or 1.0)
            elif len(words := np.unique(tokens[real], axis=0)) < 2:
                words = np.unique(tokens.reshape(-1, *tokens.shape[2:]), axis=0)
            self._words[position] = words.astype(tokens.dtype)

    def batch(self, real: np.ndarray, swapped: np.ndarray | bool = False) -> list[np.ndarray]:
        """Inputs with the mask `real`.

        The tokens are the same on every call, except `swapped` ones.
        """
        inputs = [
            x if axis is None else x.take(range(len(real)), axis, mode="wrap")
            for x, axis in zip(self._inputs, self._sample_axes, strict=True)
        ]
        drawn = np.random.default_rng(0).integers(2**16, size=real.shape) + swapped
        for position, words in self._words.items():
            inputs[position] = np.moveaxis(words[drawn % len(words)], (0, 1), self._axes[position])
        mask, like = self._mask, self._inputs[self._mask.position]
        values = np.where(real, mask.shown, mask.hidden).astype(like.dtype)
        values = values.reshape(*real.shape, *[1] * (like.ndim - 2))
        inputs[mask.position] = np.moveaxis(values, (0, 1), mask.axes)
        return [np.array(x, order="C") for x in inputs]


def _token_inputs(
    mask: Mask, batch: Batch, specs: Sequence[TensorSpec]
) -> dict[int, tuple[int, int]]:
    """The other inputs that have the mask's samples and tokens, and along which axes."""

    def dimensions(position: int) -> list[int | str]:
        sizes = batch.inputs[position].shape
        declared = zip(specs[position].shape or sizes, sizes, strict=True)
        return [symbol if is_named(symbol) else size for symbol, size in declared]

    def matching(shapes: Sequence[Sequence[int | str]]) -> dict[int, tuple[int, int]]:
        samples, tokens = (shapes[mask.position][axis] for axis in mask.axes)
        found: dict[int, tuple[int, int]] = {}
        for position, shape in enumerate(shapes):
            if position != mask.position and batch.inputs[position].dtype.kind in "biuf":
                for first, second in permutations(range(len(shape)), 2):
                    if (shape[first], shape[second]) == (samples, tokens):
                        found.setdefault(position, (first, second))
        return found

    # Exporters may give one length two names, so sizes decide where names do not.
    by_name = matching([dimensions(position) for position in range(len(specs))])
    return by_name or matching([values.shape for values in batch.inputs])
