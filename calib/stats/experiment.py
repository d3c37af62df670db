"""Asking the model whether an input is a padding mask, and where its tensors hold the tokens.

Names and sizes cannot tell: token types look just like a mask, and there may be as many channels as
tokens. So a small batch is run with other padding, with other real tokens, and with no mask.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from calib.data import Batch
from calib.errors import ModelError
from calib.signature import Shape, TensorSpec
from calib.stats.layout import Layout, Place, possible_layouts
from calib.stats.masks import MASKED, Mask, Sentences
from calib.stats.runs import Run

_ROWS, _LENGTH = 3, 13  # Sizes for dynamic axes, chosen so that other axes are seldom multiples.
_BY_CHANCE = 0.05  # The share of padded values that may look real, as where a function saturates.

Tensors = Mapping[str, np.ndarray]


class _Response(NamedTuple):
    """Which values of a tensor changed with the padding, the real tokens alone, or the mask."""

    to_padding: np.ndarray
    to_real_tokens_alone: np.ndarray
    to_mask: np.ndarray


def token_layouts(
    run: Run, outputs: Collection[str], mask: Mask, batch: Batch, specs: Sequence[TensorSpec]
) -> dict[str, Layout]:
    """The layout of each tensor that holds tokens. There are none unless `mask` hides padding."""
    sentences, given = Sentences(mask, batch, specs), mask.real(batch.inputs).shape
    declared = specs[mask.position].shape
    is_free = [declared is None or isinstance(declared[axis], str) for axis in mask.axes]
    small = (_ROWS if is_free[0] else given[0], _LENGTH if is_free[1] else given[1])
    # Some models fail on other sizes though they declare dynamic axes, so try the given ones too.
    for (rows, length), can_grow in dict.fromkeys([(small, is_free[1]), (given, False)]):
        lengths = np.resize([(length + 1) // 2, length, length - 1], rows)
        on_the_right = np.arange(length) < lengths[:, None]
        with suppress(ModelError):
            # Try padding on both sides: a causal model needs its mask only for left padding, and
            # one that reads token 0 works only with right padding.
            for real in (on_the_right[:, ::-1], on_the_right):
                if responses := _responses(run, outputs, sentences, real):
                    longer = run(sentences.batch(np.tile(real, 2))) if can_grow else {}
                    return _layouts(responses, outputs, real, longer)
            break
    return {}


def _responses(
    run: Run, outputs: Collection[str], sentences: Sentences, real: np.ndarray
) -> dict[str, _Response] | None:
    """Each tensor's response, or `None` unless the mask is what hides padding from the outputs."""
    base = run(sentences.batch(real))
    to_padding = _changes(base, run(sentences.batch(real, swapped=~real)))
    rests = {}
    for name in outputs:
        if name not in to_padding or (rest := _rest(to_padding[name], real)) is None:
            return None
        rests[name] = rest
    unmasked = run(sentences.batch(np.ones_like(real)))
    to_mask = _changes(base, unmasked)
    leaks = _changes(unmasked, run(sentences.batch(np.ones_like(real), swapped=~real)))
    if not any((leaks.get(name, False) & rest).any() for name, rest in rests.items()):
        return None
    del unmasked
    other = run(sentences.batch(real, swapped=real))
    # What is left of a score beside the mask's large number is mostly rounding error.
    to_real = {name: x & ~(base[name] < MASKED / 2) for name, x in _changes(base, other).items()}
    del base
    again = _changes(other, run(sentences.batch(real, swapped=True)))
    responses = {}
    for name in to_padding.keys() & to_mask.keys() & to_real.keys() & again.keys():
        padded = to_padding[name] | again[name]
        responses[name] = _Response(padded, to_real[name] & ~padded, to_mask[name])
    heard = (responses[name].to_real_tokens_alone.any() for name in outputs if name in responses)
    return responses if any(heard) else None


def _changes(before: Tensors, after: Tensors) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
        return {
            name: ~np.isclose(x, after[name], rtol=1e-5, atol=1e-6, equal_nan=True)
            for name, x in before.items()
            if name in after and x.shape == after[name].shape
        }


def _rest(changed: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """The real part of an output, if the padding changed nothing in it."""
    if not changed.any():
        return ~changed
    for layout in possible_layouts(changed.shape, *mask.shape):
        both = [layout._replace(tokens=(*layout.tokens, x)) for x in _twins(layout, changed, mask)]
        for each in (layout, *both):
            if not (changed & (real := _real(each, changed.shape, mask))).any():
                return real
    return None


def _layouts(
    responses: Mapping[str, _Response], outputs: Collection[str], mask: np.ndarray, longer: Tensors
) -> dict[str, Layout]:
    layouts = {}
    for name, response in responses.items():
        shape = response.to_padding.shape
        layout = _by_response(response, mask)
        if layout is None and name in outputs and _fills_in(response, mask, longer.get(name)):
            return {}
        if name in longer:
            layout = _with_growing_axes(layout, shape, longer[name].shape, mask)
        if layout is not None:
            layouts[name] = layout
    return layouts


def _by_response(response: _Response, mask: np.ndarray) -> Layout | None:
    """The layout whose padding covers most of what the padding or the mask moves."""
    live, shape = response.to_real_tokens_alone, response.to_padding.shape
    moved = (response.to_padding | response.to_mask) & ~live

    def is_silent(layout: Layout) -> bool:
        real = _real(layout, shape, mask)
        return not real.all() and live[~real].mean() <= _BY_CHANCE * live[real].mean()

    def covered(layout: Layout) -> int:
        return int(np.count_nonzero(moved & ~_real(layout, shape, mask)))

    best = max(filter(is_silent, possible_layouts(shape, *mask.shape)), key=covered, default=None)
    if best is None or not covered(best):
        return None
    for place in _twins(best, live, mask):
        alone = best._replace(tokens=(place,))
        further = _real(best, shape, mask) & ~_real(alone, shape, mask)
        if is_silent(alone) and further.any() and moved[further].mean() > 0.5:
            best = best._replace(tokens=(*best.tokens, place))
    unexplained = response.to_padding if live.any() else moved
    return None if (unexplained & _real(best, shape, mask)).any() else best


def _fills_in(response: _Response, mask: np.ndarray, longer: np.ndarray | None) -> bool:
    """Whether an output has an answer for each hidden token, as when a model restores gaps."""
    shape = response.to_padding.shape
    has_tokens = len(shape) > 2 if longer is None else longer.shape != shape
    return has_tokens and mask.shape[1] in shape and bool(response.to_real_tokens_alone.any())


def _with_growing_axes(
    layout: Layout | None, shape: Shape, longer: Shape, mask: np.ndarray
) -> Layout | None:
    """Add the axes that grow with the length: they hold tokens, even if no token affects them."""
    rows, length = mask.shape
    grown = [
        axis for axis, sizes in enumerate(zip(shape, longer, strict=False)) if len({*sizes}) > 1
    ]
    tokens = [place for place in (layout.tokens if layout else ()) if place.axis in grown]
    tokens += [Place(x) for x in grown if shape[x] == length and Place(x) not in tokens]
    samples = Place(shape.index(rows)) if rows > 1 and rows in shape and rows != length else None
    return Layout(layout.samples if layout else samples, tuple(tokens)) if tokens else None


def _twins(layout: Layout, values: np.ndarray, mask: np.ndarray) -> list[Place]:
    """The other axes that are as long as the sentences."""
    taken = {place.axis for place in (layout.samples, *layout.tokens) if place}
    return [
        Place(x) for x, size in enumerate(values.shape) if size == mask.shape[1] and x not in taken
    ]


def _real(layout: Layout, shape: Shape, mask: np.ndarray) -> np.ndarray:
    real = layout.real(shape, mask)
    assert real is not None
    return np.broadcast_to(real, shape)
