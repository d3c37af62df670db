"""Finding out, on the float graph, whether zeros around the inputs would change the outputs.

One input proves little: it may be constant, or give the same class either way. So others like it
are tried too, with louder padding, and the scores behind a decision are compared as well.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from calib.backends.zeros import may_be_mask, surround, with_zeros
from calib.errors import ModelError
from calib.graph.editing import name_of, operator
from calib.graph.operators import Trait, has
from calib.graph.session import Session
from calib.signature import Shape

Arrays = Sequence[np.ndarray]
Trial = tuple[Arrays, Iterator[Arrays]]  # Inputs, and padded forms that must give their outputs.
Crops = tuple[tuple[slice, ...], ...]  # One for each output.

_TOLERANCE = 1e-4  # Of an output's largest value. Sums in another order differ by less.
_MASKED_FROM = 1e3  # Larger outputs may be masked scores, which must not widen the tolerance.
# Values choose their shapes or their path, so no trial speaks for the next input.
_STEERED = {"NonZero", "Compress", "Unique", "NonMaxSuppression", "If", "Loop"}
# Those that can hide a change, and those that stand between them and an output.
_ENDINGS = {
    *("ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round"),
    *("Sign", "Softmax", "Sigmoid", "Tanh", "Relu", "Clip"),
    *("Cast", "Identity", "Squeeze", "Unsqueeze"),
}


class PaddingCheck:
    def __init__(self, model: ir.Model) -> None:
        self._outputs = len(model.graph.outputs)
        watched = [*model.graph.outputs, *_behind_outputs(model.graph)]
        self._names = list(map(name_of, watched))
        self._session = Session(model, list(dict.fromkeys(self._names)), optimise=False)

    def crops(self, inputs: Arrays, shapes: Sequence[Shape]) -> Crops | None:
        """Where the true outputs lie in those of padded inputs, or `None` if they change."""
        try:
            return self._crops(_trials(inputs, shapes, [False] * len(inputs)))
        except ModelError:  # Zeros may be the only valid ids, as with one type of token.
            kept = [array.dtype.kind != "f" and not array.any() for array in inputs]
            if not any(kept):
                raise
            return self._crops(_trials(inputs, shapes, kept))

    def close(self) -> None:
        self._session.__exit__()

    def _crops(self, trials: Iterator[Trial]) -> Crops | None:
        sizes = set()
        for example, paddings in trials:
            wanted = self._run(example)
            for padded in paddings:
                got = self._run(padded)
                sizes.add(tuple((a.shape, b.shape) for a, b in zip(wanted, got, strict=True)))
                if len(sizes) > 1 or not all(map(_begins_with, got, wanted)):
                    return None
        return tuple(_crop(*pair) for pair in sizes.pop()[: self._outputs])

    def _run(self, inputs: Arrays) -> list[np.ndarray]:
        found = dict(zip(dict.fromkeys(self._names), self._session(inputs), strict=True))
        return [np.asarray(found[name]) for name in self._names]


def is_steered_by_values(graph: ir.Graph) -> bool:
    """Whether the inputs' values, and not only their shapes, choose a shape or a branch."""
    varying = {value for value in graph.inputs if not value.is_initializer()}
    for node in graph:
        reads = not varying.isdisjoint(node.inputs)
        if reads and operator(node) in _STEERED:
            return True
        if operator(node) in ("If", "Loop") or (reads and not has(node, Trait.READS_SHAPE)):
            varying.update(node.outputs)
    return False


def _behind_outputs(graph: ir.Graph) -> Iterator[ir.Value]:
    for value in graph.outputs:
        while (node := value.producer()) and operator(node) in _ENDINGS and node.inputs[0]:
            value = node.inputs[0]
            if value.producer():
                yield value


def _trials(inputs: Arrays, shapes: Sequence[Shape], kept: Sequence[bool]) -> Iterator[Trial]:
    """The inputs, others like them, and those with full masks. The `kept` ones never vary."""
    random = np.random.default_rng(0)
    masks = list(map(may_be_mask, inputs))

    def padded(example: Arrays, *signs: int) -> Iterator[Arrays]:
        for sign in signs:
            yield [
                _with_noise(array, shape, sign) if sign and not mask else with_zeros(array, shape)
                for array, shape, mask in zip(example, shapes, masks, strict=True)
            ]

    yield inputs, padded(inputs, 0)
    others = [
        array if keep or array.shape == shape else _other(array, random)
        for array, shape, keep in zip(inputs, shapes, kept, strict=True)
    ]
    yield others, padded(others, 0, 1, -1)
    if any(masks):
        full = [
            np.ones_like(array) if mask and not keep else array
            for array, mask, keep in zip(others, masks, kept, strict=True)
        ]
        yield full, padded(full, 0)


def _other(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Other values that the model should accept: a mask stays a mask, and ids stay valid."""
    if may_be_mask(array):
        mask = random.integers(0, 2, array.shape).astype(array.dtype)
        mask[..., 0] = 1  # Attention to nothing has no meaning.
        return mask
    low, high = array.min().item(), array.max().item()
    if array.dtype.kind != "f":
        low = min(low, 1) if low == high else low
        return random.integers(low, high, array.shape, array.dtype, endpoint=True)
    if not np.isfinite(high - low):
        return array
    low, high = sorted((low / 2, high)) if low == high else (low, high)
    return random.uniform(low, high, array.shape).astype(array.dtype)


def _with_noise(array: np.ndarray, shape: Shape, sign: int) -> np.ndarray:
    """Padding that would be noticed, with one sign or the other, even by a maximum."""
    if array.dtype.kind != "f":
        return surround(array, np.full(shape, array.max() if sign > 0 else array.min()))
    noise = np.random.default_rng(0).uniform(-1, 1, shape)
    noise = (noise + np.sign(noise)) * 2 * sign * np.abs(array).max()
    return surround(array, noise.astype(array.dtype))


def _crop(exact: Shape, padded: Shape) -> tuple[slice, ...]:
    # An axis that did not grow is left whole, since its size may depend on the data.
    return tuple(slice(a if a < b else None) for a, b in zip(exact, padded, strict=True))


def _begins_with(padded: np.ndarray, wanted: np.ndarray) -> bool:
    if padded.ndim != wanted.ndim:
        return False
    got = padded[tuple(map(slice, wanted.shape))]
    if wanted.dtype.kind != "f" or got.shape != wanted.shape:
        return np.array_equal(wanted, got)
    sizes = np.abs(wanted)
    usual = sizes.max(initial=0, where=sizes < _MASKED_FROM)
    allowed = _TOLERANCE * np.maximum(sizes, usual)
    return bool(np.isfinite(sizes).all() and (np.abs(wanted - got) <= allowed).all())
