"""Measuring the worst output of a quantized model against the float model's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from calib.calibration.goal import DEFAULT_FLOOR_DB
from calib.calibration.next_tokens import NextTokens
from calib.data import Batch
from calib.data.batch import batch_dimension
from calib.data.rebatch import fit_batch, rebatch
from calib.data.spool import Spool
from calib.graph import Model
from calib.graph.outputs import Witness, witnesses
from calib.graph.session import Session
from calib.metrics import Sqnr
from calib.stats.padding import Padding, find_padding, may_be_padded

# The SQNR reported when there is no error at all, or negated when there is no signal.
LIMIT_DB = 200.0
# The KL divergence allowed, in nats. Over nine in ten top tokens then stay the same, even where
# many are almost equally likely.
MOST_DIVERGENCE = 0.007
_PIECE = 2  # Samples per run. It is small because measuring layers keeps every tensor of a run.
_MOST_BYTES = 2**30  # The limit on the float outputs that are stored for all trials.
_MASKED = -1e4  # Scores at or below this have been masked out by the model.
_MOST_COLOURS = 4  # A convolution with this many outputs or fewer gives an image, not class scores.
_MOST_ROWS = 2000  # The limit on rows to pair up, for outputs whose order may change.
_NOTHING = np.zeros(0, np.float32)


class Piece(NamedTuple):
    """A few samples, with the float model's outputs for them."""

    inputs: list[np.ndarray]
    samples: int
    wanted: list[np.ndarray]


class Judge:
    """The samples to judge on and their float outputs, computed on demand and kept on disk."""

    def __init__(self, floats: Model, batches: Iterable[Batch], keeps_tokens: bool = False) -> None:
        self.floats, self.keeps_tokens, specs = floats, keeps_tokens, floats.inputs
        self.witnesses = witnesses(floats.onnx.graph)
        self.tensors = [each.tensor for each in self.witnesses]
        rest = iter(batches)
        self._first = next(rest)
        # Finding the padding takes a dozen runs. A language model is slow, so it waits until a
        # batch looks padded.
        self.is_language = any(each.of_tokens for each in self.witnesses)
        self._padding: Padding | None = None
        if not self.is_language:
            self._padding = self.padding(self.tensors)
        small: Iterable[Batch] = chain([self._first], rest)
        if not isinstance(batch_dimension(specs), int):
            small = rebatch(small, 1 if self.is_language else _PIECE, specs)
        self._waiting: Iterator[Batch] = (
            piece for batch in small for piece in fit_batch(batch, specs)
        )
        self._spool, self._bytes, self._inputs = Spool(bounded=True), 0, len(specs)
        self._session: Session | None = None
        self._exact = floats

    def padding(self, tensors: Sequence[str]) -> Padding:
        if self.is_language and self._padding is None:
            return Padding()
        return find_padding(self.floats, [self._first], tensors)

    def __enter__(self) -> Judge:
        return self

    def __exit__(self, *exception: object) -> None:
        self._spool.close()
        self._close_session()

    def _close_session(self) -> None:
        if self._session is not None:
            self._session.__exit__()
            self._session = None

    def run_ahead(self, source: Model, tokens: int) -> None:
        """Run the float model on about `tokens` tokens now, then free it and use no more samples.

        `source` is run if possible: it gives the same outputs, and is in memory already.
        """
        if {spec.name for spec in source.outputs}.issuperset(self.tensors):
            self._exact = source
        for piece in self:
            if (tokens := tokens - self.tokens_in(piece)) <= 0:
                break
        self._waiting = iter(())
        self._close_session()

    def tokens_in(self, piece: Piece) -> int:
        """How many tokens, without the padding, a language model gave logits for."""
        logits = (x for each, x in zip(self.witnesses, piece.wanted, strict=True) if each.of_tokens)
        return max((int((x.max(axis=-1) > _MASKED).sum()) for x in logits if x.size), default=0)

    def __iter__(self) -> Iterator[Piece]:
        for batch in self._spool:
            yield Piece(batch.inputs[: self._inputs], batch.samples, batch.inputs[self._inputs :])
        while self.tensors and self._bytes < _MOST_BYTES and (new := next(self._waiting, None)):
            if self._padding is None and may_be_padded(self.floats, new):
                self._padding = find_padding(self._exact, [self._first], self.tensors)
            padding = self._padding or Padding()
            self._session = self._session or Session(self._exact.onnx, self.tensors)
            # An output whose type was not declared may turn out to be a sequence.
            wanted = [
                padding.blank(new, name, x) if isinstance(x, np.ndarray) else _NOTHING
                for name, x in zip(self.tensors, self._session(new.inputs), strict=True)
            ]
            self._bytes += sum(x.nbytes for x in wanted)
            self._spool.append(Batch([*new.inputs, *wanted], None, new.samples))
            yield Piece(new.inputs, new.samples, wanted)


class Score:
    """The SQNR so far of the worst tensor judged. Logits are also judged without their mean."""

    def __init__(self, judge: Judge) -> None:
        self._witnesses, self._keeps_tokens = judge.witnesses, judge.keeps_tokens
        self._next_tokens: dict[str, NextTokens] = {}
        self._ratios: dict[tuple[str, bool], Sqnr] = {}
        self.samples = 0

    def add(self, piece: Piece, outputs: Sequence[np.ndarray]) -> None:
        self.samples += piece.samples
        for witness, got, wanted in zip(self._witnesses, outputs, piece.wanted, strict=True):
            if wanted.dtype.kind != "f" or not wanted.size:
                continue
            if witness.of_tokens and got.shape == wanted.shape:
                sums = self._next_tokens.setdefault(witness.tensor, NextTokens())
                sums.add(got, wanted)
                self._ratios[witness.tensor, False] = sums.plain
                self._ratios[witness.tensor, True] = sums.centred
                continue
            if witness.unordered or got.shape != wanted.shape:
                got, wanted = _matched(got, wanted)
            wanted = np.where((wanted <= _MASKED) & np.isclose(got, wanted, 0.01), np.nan, wanted)
            self._ratios.setdefault((witness.tensor, False), Sqnr()).update(got, wanted)
            if (axis := _class_axis(witness, wanted.shape)) is not None:
                counted = np.isfinite(wanted)
                centred = (x - _mean(x, counted, axis) for x in (got, wanted))
                self._ratios.setdefault((witness.tensor, True), Sqnr()).update(*centred)

    @property
    def values(self) -> int:
        """The fewest values seen so far in any tensor that is judged."""
        return min((each.values for each in self._ratios.values()), default=0)

    @property
    def sqnr_db(self) -> float | None:
        """The worst SQNR so far. An output that is always zero has no signal, and is left out."""
        known = [x.value for x in self._ratios.values() if x.signal and x.value is not None]
        return min(max(min(known), -LIMIT_DB), LIMIT_DB) if known else None

    @property
    def tokens(self) -> int:
        return max((each.tokens for each in self._next_tokens.values()), default=0)

    @property
    def merit_db(self) -> float | None:
        """The figure that must reach the target: the SQNR, or less if next tokens have changed.

        KL divergence grows with the error's power, so it is converted to decibels too, with
        `MOST_DIVERGENCE` at the default target.
        """
        worst = max((each.divergence for each in self._next_tokens.values()), default=0)
        if self.sqnr_db is None or not self._keeps_tokens or not worst:
            return self.sqnr_db
        by_tokens = DEFAULT_FLOOR_DB - 10 * math.log10(worst / MOST_DIVERGENCE)
        return max(min(self.sqnr_db, by_tokens), -LIMIT_DB)


def _class_axis(witness: Witness, shape: tuple[int, ...]) -> int | None:
    if witness.logits_of is None or not shape:
        return None
    if witness.logits_of.startswith("Conv") and len(shape) > 2:
        is_picture = shape[1] <= _MOST_COLOURS and math.prod(shape[2:]) > 1
        return 1 if shape[1] > 1 and not is_picture else None
    return -1 if shape[-1] > 1 else None


def _mean(x: np.ndarray, counted: np.ndarray, axis: int) -> np.ndarray:
    total = np.sum(x, axis, np.float64, keepdims=True, where=counted)
    return total / np.maximum(counted.sum(axis, keepdims=True), 1)


def _matched(got: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each float row with the nearest quantized row. Returns (quantized, float)."""
    width = wanted.shape[-1] if wanted.ndim > 1 else 1
    rows = wanted.reshape(-1, width)[:_MOST_ROWS]
    if not got.size or (got.ndim > 1 and got.shape[-1] != width):
        return np.zeros_like(rows), rows
    rows = rows[np.isfinite(rows).all(axis=1)]
    offered = got.reshape(-1, width)[: 2 * _MOST_ROWS]
    return offered[np.nan_to_num(cdist(rows, offered), nan=np.inf).argmin(axis=1)], rows
