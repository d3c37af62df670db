"""Language models: how far the next token's probabilities move, and the perplexity of the text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from calib.comparison import intervals
from calib.comparison.tasks.base import Criterion, Result, Task
from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.tokens import Positions, TokenLayout, find_layout, following
from calib.comparison.tasks.views import Answer, View
from calib.errors import BackendError, check_count
from calib.huggingface.feeds import NO_LABEL
from calib.huggingface.names import PRESENT

# In nats for a token. A divergence of 0.1 raises the perplexity by about a tenth.
_MAX_DIVERGENCE, _CEILING = 0.1, 0.25
_WIDER_THAN_HIDDEN_STATES = 10_000
_STEPS_TO_LOOK_AT = 8
_REPEATS_OF_A_MASKED_MODEL = 0.5  # Such as BERT, which mostly picks the token that it is given.
_SCORES_AT_ONCE = 2**22  # Bounds the copies that a softmax makes.
_LEAST_LOG = -80.0  # A probability of 0 would make any figure infinite.

Targets = Callable[[Step, Positions], np.ndarray | None]


@dataclass(frozen=True)
class Language(Task):
    """`pad_token` is the id that pads the texts of a model that takes no mask."""

    name: ClassVar[str] = "language"
    pad_token: int | None = None

    def __post_init__(self) -> None:
        check_count("pad_token", self.pad_token, least=0, optional=True)

    def is_evident(self, run: FloatRun) -> bool:
        if run.card is not None or (layout := find_layout(run)) is None:
            return False
        is_wide = layout.vocabulary >= _WIDER_THAN_HIDDEN_STATES
        is_named = "logits" in run.names[layout.logits]
        is_named &= run.first.reference[layout.logits].ndim == 3
        return is_wide or is_named or any(name.startswith(PRESENT) for name in run.names)

    def fit(self, run: FloatRun) -> NextTokens:
        if (layout := find_layout(run, self.pad_token)) is None:
            needs = "token ids [batch, tokens] as an input, and logits [batch, tokens, vocabulary]"
            raise run.misfit(self.name, needs)
        return NextTokens(run, layout)

    def ignores(self, output: str) -> bool:
        """Keys and values matter only through the logits that they lead to."""
        name = output.lower()
        return name.startswith(("present", "past", "new_past")) or "cache" in name


class NextTokens:
    """Reads the logits, and knows what each position should predict."""

    def __init__(self, run: FloatRun, layout: TokenLayout) -> None:
        self.layout, self._card = layout, run.card
        self.outputs = [run.names[layout.logits]]
        scores = run.first.reference[layout.logits]
        self._is_softmax = scores.min() >= 0 and np.allclose(scores.sum(axis=-1), 1, atol=0.01)
        certainty, repeats = self._habits(run)
        # A model that is nearly indifferent cannot diverge by much, even if it is ruined.
        share = min(float(f"{certainty:.1g}"), 1.0) or 1.0
        limit, ceiling = (float(f"{each * share:.3g}") for each in (_MAX_DIVERGENCE, _CEILING))
        self.criterion = Criterion("kl_divergence", "KL divergence from FP32", limit, ceiling)
        fills_gaps = run.card.fills_gaps if run.card else repeats > _REPEATS_OF_A_MASKED_MODEL
        self.targets = _choose_targets(run, layout, fills_gaps)

    @property
    def _tokenizer(self) -> Any:
        return self._card.tokenizer if self._card and self._card.processor else None

    def tally(self) -> _Sums:
        return _Sums(self)

    def view(self, step: Step, sample: int) -> View:
        positions = self.layout.positions(step)
        real, targets = positions.real[sample], self.targets(step, positions)
        before, after = (self._answer(x[sample].argmax(axis=-1)[real]) for x in self.logits(step))
        truth = None if targets is None else self._answer(targets[sample][real])
        prompt = None
        if self._card and self._tokenizer and not self._card.takes_audio:
            is_answer = self._card.config.is_encoder_decoder
            text = step.batch.inputs[0][sample] if is_answer else positions.tokens[sample][real]
            prompt = self._tokenizer.decode(text, skip_special_tokens=True)
        summary = f"KL divergence {self.tally().update(step)[sample]:.3g}"
        return View(before, after, truth, prompt, summary)

    def logits(self, step: Step) -> tuple[np.ndarray, np.ndarray]:
        """The float model's, and the row's."""
        wanted, got = step.reference[self.layout.logits], step.outputs[self.layout.logits]
        if got.shape != wanted.shape:
            raise BackendError(f"its logits are {list(got.shape)}, and FP32's {list(wanted.shape)}")
        shape = (step.batch.samples, -1, self.layout.vocabulary)
        return wanted.reshape(shape), got.reshape(shape)

    def log_probabilities(self, scores: np.ndarray) -> np.ndarray:
        from scipy.special import log_softmax

        scores = scores.astype(np.float32, copy=False)
        if self._is_softmax:
            scores = np.log(np.maximum(scores, math.exp(_LEAST_LOG)))
        return np.maximum(log_softmax(scores, axis=-1), _LEAST_LOG)

    def pieces(self, real: np.ndarray) -> Iterator[np.ndarray]:
        """The real positions of one sample, a few at a time."""
        places, size = np.flatnonzero(real), max(_SCORES_AT_ONCE // self.layout.vocabulary, 1)
        return (places[start : start + size] for start in range(0, len(places), size))

    def _habits(self, run: FloatRun) -> tuple[float, float]:
        """How far the float model is from guessing, in nats, and how often it picks its input."""
        certainties, repeats = [], []
        for step in islice(run, _STEPS_TO_LOOK_AT):
            rows = zip(self.logits(step)[0], *self.layout.positions(step), strict=True)
            for logits, tokens, real in rows:
                for places in self.pieces(real):
                    logs = self.log_probabilities(logits[places])
                    certainties += list((np.exp(logs) * logs).sum(axis=1) + math.log(logs.shape[1]))
                    repeats += list(logs.argmax(axis=1) == tokens[places])
        if not repeats:
            raise run.misfit("language", "tokens that are not padding")
        return max(float(np.mean(certainties)), 0.0), float(np.mean(repeats))

    def _answer(self, tokens: np.ndarray) -> Answer:
        spell = self._tokenizer.decode if self._tokenizer else str
        return Answer(tokens=[spell(token) if token >= 0 else "" for token in tokens.tolist()])


class _Sums:
    """For each sample: tokens, divergence, tokens that agree, labels, and their log-loss."""

    def __init__(self, examiner: NextTokens) -> None:
        self._examiner = examiner
        self._terms: list[np.ndarray] = []

    def update(self, step: Step) -> np.ndarray:
        examiner = self._examiner
        positions = examiner.layout.positions(step)
        targets = examiner.targets(step, positions)
        if targets is None:
            targets = np.full(positions.tokens.shape, NO_LABEL)
        terms = np.zeros((step.batch.samples, 5))
        rows = zip(terms, *examiner.logits(step), positions.real, targets, strict=True)
        for sums, wanted, got, real, labels in rows:
            for places in examiner.pieces(real):
                before, after = (examiner.log_probabilities(x[places]) for x in (wanted, got))
                divergence = (np.exp(before) * (before - after)).sum(dtype=np.float64)
                agreed = np.count_nonzero(before.argmax(axis=1) == after.argmax(axis=1))
                known = np.flatnonzero(labels[places] >= 0)
                loss = -after[known, labels[places][known]].sum(dtype=np.float64)
                sums += np.array([len(places), max(divergence, 0.0), agreed, len(known), loss])
        self._terms.append(terms)
        return terms[:, 1] / np.maximum(terms[:, 0], 1)

    def result(self) -> Result:
        terms = np.concatenate(self._terms)
        tokens, divergence, agreed, labels, loss = terms.sum(axis=0).tolist()
        metrics = {"kl_divergence": divergence / tokens, "next_token_agreement": agreed / tokens}
        if labels:
            metrics["perplexity"] = math.exp(loss / labels)
        # The tokens of a text are alike, so it is the texts that are drawn again.
        interval = intervals.of_statistic(lambda sums: sums[1] / max(sums[0], 1), terms)
        return Result(metrics, divergence / tokens, interval)


def _choose_targets(run: FloatRun, layout: TokenLayout, fills_gaps: bool) -> Targets:
    """The token that should come at each position. Without labels, a text is its own."""
    if not run.labelled:
        # A masked model sees what follows, and a decoder here is fed the float model's answer.
        if fills_gaps or (run.card and run.card.config.is_encoder_decoder):
            return lambda step, positions: None
        return lambda step, positions: following(positions, positions.tokens)

    def labels(step: Step, positions: Positions) -> np.ndarray:
        given, shape = step.batch.labels, positions.tokens.shape
        fits = given is not None and given.dtype.kind in "iu" and given.size == math.prod(shape)
        if given is None or not fits or given.max() >= layout.vocabulary:
            needs = f"no labels, or the id of a token, under {layout.vocabulary}, for each position"
            raise run.misfit("language", needs)
        return given.reshape(shape).astype(np.int64)

    def are_the_inputs(step: Step) -> bool:
        given = labels(step, positions := layout.positions(step))
        return bool(((given == positions.tokens) | (given < 0)).all())

    # transformers takes the inputs as labels, and shifts them itself. Others take them shifted.
    if not fills_gaps and all(map(are_the_inputs, islice(run, _STEPS_TO_LOOK_AT))):
        return lambda step, positions: following(positions, labels(step, positions))
    return labels
