"""Greedy decoding for speech models that score each letter, or a blank, in each frame (CTC)."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calib.comparison.tasks.steps import FloatRun
from calib.data import Batch
from calib.errors import OptionError
from calib.files import read_text

Vocabulary = Sequence[str] | Mapping[str, int] | str | os.PathLike[str]

_BLANKS = ("<blank>", "<blk>", "<pad>", "[pad]", "<eps>", "", "_", "-")  # The surest come first.
_SPECIAL = re.compile(r"<\S+?>|\[[A-Z]+\]")
_SPACES = re.compile("<space>|[|▁]")  # wav2vec2's bar, and SentencePiece's low block.
_MAX_MIB = 16


@dataclass(frozen=True)
class Greedy:
    """Takes each frame's best token. `spell` merges repeats, drops blanks and makes the text."""

    scores: int  # Its place among the outputs, as is `lengths`.
    spell: Callable[[np.ndarray], str]
    lengths: int | None = None
    mask: int | None = None  # Among the inputs.

    def __call__(self, outputs: list[np.ndarray], batch: Batch) -> list[str]:
        best = outputs[self.scores].argmax(axis=-1)
        best = best if len(best) == batch.samples else best.T[: batch.samples]  # Frames first.
        frames = np.full(batch.samples, best.shape[1])
        if self.lengths is not None:
            frames = outputs[self.lengths]
        elif self.mask is not None:
            frames = np.ceil(frames * batch.inputs[self.mask][: batch.samples].mean(axis=1))
        return [self.spell(row[: int(count)]) for row, count in zip(best, frames, strict=True)]


def greedy(run: FloatRun, vocabulary: Vocabulary | None, blank: int | None) -> Greedy:
    """By the user's vocabulary, or else by the model's own tokenizer."""
    outputs, samples = run.first.reference, run.first.batch.samples
    places = [at for at, x in enumerate(outputs) if x.ndim == 3 and samples in x.shape[:2]]
    places.sort(key=lambda at: "logits" not in run.names[at])
    needs = "scores [batch, frames, tokens] and a vocabulary, or a decoder that makes the texts"
    if not places or (vocabulary is None and not (run.card and run.card.task == "transcription")):
        raise run.misfit("transcription", needs)
    if vocabulary is None:
        scores, spell = places[0], _by_tokenizer(run.card and run.card.tokenizer)
    else:
        tokens = _tokens(vocabulary)
        fitting = [at for at in places if outputs[at].shape[2] - len(tokens) in (0, 1)]
        if not fitting:
            needs = f"a score for each of the vocabulary's {len(tokens)} tokens in each frame"
            raise run.misfit("transcription", needs)
        scores, spell = fitting[0], _by_tokens(tokens, outputs[fitting[0]].shape[2], blank)
    lengths = (
        at
        for at, (name, x) in enumerate(zip(run.names, outputs, strict=True))
        if "len" in name.lower() and x.shape == (samples,)
    )
    masks = (at for at, spec in enumerate(run.inputs) if spec.name == "attention_mask")
    return Greedy(scores, spell, next(lengths, None), next(masks, None))


def _by_tokenizer(tokenizer: Any) -> Callable[[np.ndarray], str]:
    # skip_special_tokens would drop the blanks first, and with them double letters.
    return lambda best: _SPECIAL.sub("", tokenizer.decode(best.tolist()))


def _by_tokens(tokens: list[str], width: int, blank: int | None) -> Callable[[np.ndarray], str]:
    if blank is not None and blank >= width:
        raise OptionError(f"blank is {blank}, and the model scores only {width} tokens")
    if width > len(tokens):  # The vocabulary leaves the blank out. NeMo's models have it last.
        blank = len(tokens) if blank is None else blank
        tokens = [*tokens[:blank], "", *tokens[blank:]]
    elif blank is None:
        lowered = [token.lower() for token in tokens]
        blank = next((lowered.index(each) for each in _BLANKS if each in lowered), None)
    if blank is None:
        raise OptionError(
            f"none of the vocabulary's tokens {tokens[:5]}... is a usual name for CTC's blank; "
            "call it <blank>, or give its id as `blank`"
        )
    pieces = [_SPECIAL.sub("", _SPACES.sub(" ", token)) for token in tokens]
    pieces[blank] = ""
    return lambda best: "".join(pieces[token] for token in best[np.diff(best, prepend=-1) != 0])


def _tokens(vocabulary: Any) -> list[str]:
    """In the order of their ids."""
    if isinstance(vocabulary, str | os.PathLike):
        vocabulary = _read(Path(vocabulary))
    if isinstance(vocabulary, Mapping) and all(isinstance(x, int) for x in vocabulary.values()):
        if sorted(vocabulary.values()) != list(range(len(vocabulary))):
            raise OptionError(f"the vocabulary's ids are not 0 to {len(vocabulary) - 1}, each once")
        vocabulary = sorted(vocabulary, key=vocabulary.__getitem__)
    if not isinstance(vocabulary, Sequence) or not all(isinstance(x, str) for x in vocabulary):
        raise OptionError(
            "vocabulary must be a list of tokens, a dict of tokens and their ids, or a file of "
            f"either, not {vocabulary!r:.80}"
        )
    return list(vocabulary)


def _read(path: Path) -> Any:
    """JSON, or a token on each line, which its id may follow."""
    text = read_text(path, "vocabulary", _MAX_MIB, OptionError)
    if path.suffix.lower() == ".json":
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise OptionError(f"the vocabulary {path} is not JSON: {error}") from error
    lines = text.rstrip("\r\n").splitlines()
    numbered = [found for line in lines if (found := re.fullmatch(r"(.+?)\s+(\d+)\s*", line))]
    if len(numbered) == len(lines):
        return {found[1]: int(found[2]) for found in numbered}
    return [line.strip() or line for line in lines]
