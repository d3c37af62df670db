"""Where a language model's tokens, its mask and its logits are, and what each should predict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calib.comparison.tasks.steps import FloatRun, Step
from calib.huggingface.feeds import NO_LABEL


class Positions(NamedTuple):
    """Each is [samples, positions], and lines up with the logits."""

    tokens: np.ndarray
    real: np.ndarray  # False for padding.


@dataclass(frozen=True)
class TokenLayout:
    """Places among the model's inputs and outputs."""

    tokens: int
    mask: int | None
    logits: int
    vocabulary: int  # Its size.
    pad_token: int | None = None

    def logits_in(self, outputs: list[np.ndarray], samples: int) -> np.ndarray:
        """[samples, positions, vocabulary]. Some models give only the last position."""
        return outputs[self.logits].reshape(samples, -1, self.vocabulary)

    def positions(self, step: Step) -> Positions:
        samples, inputs = step.batch.samples, step.batch.inputs
        logits = self.logits_in(step.reference, samples)
        tokens = inputs[self.tokens][:samples]
        if logits.shape[1] != tokens.shape[1]:
            return Positions(tokens[:, -1:], np.ones((samples, 1), bool))
        if self.mask is not None:  # With a cache, it covers the earlier tokens too.
            real = inputs[self.mask][:samples, -tokens.shape[1] :] != 0
        else:  # An input may have been found to act as a mask, whatever its name.
            name, output = step.names[self.logits], step.reference[self.logits]
            blanked = step.padding.blank(step.batch, name, output)
            real = blanked.reshape(logits.shape).max(axis=-1) > -np.inf
        return Positions(tokens, real & (tokens != self.pad_token))


def find_layout(run: FloatRun, pad_token: int | None = None) -> TokenLayout | None:
    """`None` unless an output has a score for each token that there may be, at each position."""
    step, names = run.first, [spec.name for spec in run.inputs]
    inputs = [at for at, x in enumerate(step.batch.inputs) if _may_be_tokens(names[at], x)]
    inputs.sort(key=lambda at: ("decoder" not in names[at], "input_ids" not in names[at]))
    outputs = [at for at, x in enumerate(step.reference) if x.dtype.kind == "f" and 1 < x.ndim < 4]
    outputs.sort(key=lambda at: ("logits" not in run.names[at], -step.reference[at].shape[-1]))
    for logits in outputs:
        *leading, vocabulary = step.reference[logits].shape
        for at in inputs:
            tokens = step.batch.inputs[at][: step.batch.samples]
            fits = int(np.prod(leading)) in (tokens.size, len(tokens))
            if fits and tokens.max() < vocabulary:
                return TokenLayout(at, _mask_of(at, run), logits, vocabulary, pad_token)
    return None


def following(positions: Positions, tokens: np.ndarray) -> np.ndarray:
    """For each position the next of these tokens, where both are real."""
    labels = np.full(tokens.shape, NO_LABEL)
    labels[:, :-1] = np.where(positions.real[:, 1:], tokens[:, 1:], NO_LABEL)
    return labels


def _may_be_tokens(name: str, values: np.ndarray) -> bool:
    is_other = any(word in name.lower() for word in ("mask", "position", "type", "segment"))
    return values.dtype.kind in "iu" and values.ndim == 2 and values.size > 0 and not is_other


def _mask_of(tokens: int, run: FloatRun) -> int | None:
    """Only the usual name promises that 0 hides a token. An encoder's mask is for other tokens."""
    name = "decoder_attention_mask" if "decoder" in run.inputs[tokens].name else "attention_mask"
    found = (at for at, spec in enumerate(run.inputs) if spec.name == name)
    return next((at for at in found if run.first.batch.inputs[at].ndim == 2), None)
