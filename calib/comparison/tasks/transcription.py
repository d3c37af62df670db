"""Speech recognition: word and character error, against the float transcript and the truth."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from calib.comparison import intervals
from calib.comparison.tasks import ctc
from calib.comparison.tasks.base import Criterion, Result, Task
from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.views import Answer, View
from calib.comparison.tasks.word_errors import count_errors, jiwer, lacks_spaces, plain
from calib.data import Batch
from calib.errors import OptionError, check_count
from calib.text import counted

# Each is a limit and a ceiling. Where the float model errs, any noise changes which wrong word it
# picks, so a sound model differs from it in more words than it loses.
_MAX_RISE, _MAX_DIFFERENCE = (0.02, 0.15), (0.15, 0.3)
_RISE_OF_FLOAT_RATE = 0.2  # Is added to the limit, since hard clips hold more close calls.
_TOO_WRONG_TO_TELL = 0.5  # A float model that errs more has little left to lose.
_RATES = ("wer", "cer")

Decode = Callable[[list[np.ndarray], Batch], list[str]]


@dataclass(frozen=True)
class Transcription(Task):
    """A Hugging Face model needs no option, and any other a `vocabulary` or a `decoder`.

    Attributes:
        vocabulary: A CTC model's tokens: a list, a dict with their ids, or a file of either.
        blank: The id of CTC's blank, if it has no usual name.
        decoder: Makes a batch's texts from the list of its outputs.
        normalize: Is applied to every text, in place of lowering it and dropping punctuation.
        generate: Options for a model that generates, such as `{"language": "de"}`.
    """

    name: ClassVar[str] = "transcription"
    vocabulary: ctc.Vocabulary | None = None
    blank: int | None = None
    decoder: Callable[[list[np.ndarray]], Sequence[str]] | None = None
    normalize: Callable[[str], str] | None = None
    generate: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_count("blank", self.blank, least=0, optional=True)
        for option in ("decoder", "normalize"):
            if (given := getattr(self, option)) is not None and not callable(given):
                raise OptionError(f"{option} must be a function, not {given!r}")
        if self.decoder is not None and self.vocabulary is not None:
            raise OptionError("give a decoder or a vocabulary, not both")
        if self.generate is not None and not isinstance(self.generate, Mapping):
            raise OptionError(f"generate must be a dict of options, not {self.generate!r}")

    def is_evident(self, run: FloatRun) -> bool:
        """Only a Hugging Face model's class shows it."""
        return False

    def fit(self, run: FloatRun) -> Transcripts:
        jiwer()
        if self.generate and not (run.card and run.card.config.is_encoder_decoder):
            raise OptionError(
                "generate is for a Hugging Face model that generates, as Whisper does"
            )
        labels = run.first.batch.labels
        if labels is not None and (labels.dtype.kind != "U" or labels.size != len(labels)):
            raise run.misfit(self.name, "no labels, or one text for each clip")
        return Transcripts(run, *self._reader(run), self.normalize or plain)

    def _reader(self, run: FloatRun) -> tuple[Decode, Sequence[str]]:
        """What makes the texts, and the outputs that it reads."""
        if decoder := self.decoder:

            def decode(outputs: list[np.ndarray], batch: Batch) -> list[str]:
                made = decoder(outputs)
                texts = list(made) if isinstance(made, list | tuple | np.ndarray) else [made]
                if len(texts) != batch.samples or not all(isinstance(x, str) for x in texts):
                    needs = f"a text for each clip from the decoder, which gave {made!r:.80}"
                    raise run.misfit(self.name, needs)
                return list(map(str, texts))

            return decode, run.names
        for at, output in enumerate(run.first.reference):
            if output.dtype.kind in "OU" and output.size == run.first.batch.samples:
                return lambda outputs, _: list(map(str, outputs[at].flat)), [run.names[at]]  # noqa: B023
        if run.card and run.card.config.is_encoder_decoder:
            raise OptionError(
                f"{run.card.name} transcribes only with both of its graphs, as compare runs them. "
                "For its decoder alone, as tune takes it, the task is language"
            )
        greedy = ctc.greedy(run, self.vocabulary, self.blank)
        return greedy, [run.names[greedy.scores]]


class Transcripts:
    """Reads the texts, and chooses the error rate that the gate bounds."""

    def __init__(
        self, run: FloatRun, decode: Decode, outputs: Sequence[str], normalize: Callable[[str], str]
    ) -> None:
        self._decode, self.outputs, self._normalize = decode, outputs, normalize
        heard, truths = [], []
        for step in run:
            before, _, truth = self.normalised(step)
            heard += before
            truths += truth
        if not any(heard):
            raise run.misfit("transcription", "words, and the float model hears none in any clip")
        self.rate = "cer" if lacks_spaces("".join(heard)) else "wer"
        float_rate = self._float_rate(run, truths, heard) if truths else math.inf
        self.by_truth = float_rate <= _TOO_WRONG_TO_TELL
        name = self.rate.upper()
        if self.by_truth:
            least, ceiling = _MAX_RISE
            limit = round(least + _RISE_OF_FLOAT_RATE * float_rate, 3)
            self.criterion = Criterion(self.rate, f"INT8 {name} - FP32 {name}", limit, ceiling)
        else:
            loss = f"{name} against FP32's transcript"
            self.criterion = Criterion(f"{self.rate}_vs_float", loss, *_MAX_DIFFERENCE)

    def tally(self) -> _Edits:
        return _Edits(self)

    def view(self, step: Step, sample: int) -> View:
        before, after, truth = (Answer(text=x[sample]) if x else None for x in self._texts(step))
        heard, got, _ = self.normalised(step)
        edits, length, _ = count_errors(heard[sample], got[sample], self.rate)
        unit = "word" if self.rate == "wer" else "character"
        summary = f"{counted(edits, 'change')} in {counted(length, unit)}"
        return View(before or Answer(), after or Answer(), truth, summary=summary)

    def normalised(self, step: Step) -> list[list[str]]:
        return [[" ".join(self._normalize(x).split()) for x in each] for each in self._texts(step)]

    def _texts(self, step: Step) -> list[list[str]]:
        """The float model's, the row's, and the true ones if there are any."""
        before, after = (self._decode(each, step.batch) for each in (step.reference, step.outputs))
        labels = step.batch.labels
        return [before, after, [] if labels is None else list(map(str, labels.flat))]

    def _float_rate(self, run: FloatRun, truths: list[str], heard: list[str]) -> float:
        counts = [count_errors(*pair, self.rate) for pair in zip(truths, heard, strict=True)]
        edits, length, hits = np.sum(counts, axis=0)
        if not hits:
            needs = f"the clips' own texts, but the float model gets no word of any: {heard[0]!r}"
            raise run.misfit("transcription", f"{needs} is its first")
        return float(edits / length)


class _Edits:
    """For each clip and rate, the edits and the length of the text that they are counted from."""

    def __init__(self, examiner: Transcripts) -> None:
        self._examiner = examiner
        self._counts: dict[str, list[tuple[int, int]]] = {}

    def update(self, step: Step) -> np.ndarray:
        before, after, truth = self._examiner.normalised(step)
        rate = self._examiner.rate
        if truth:
            self._add("float", truth, before, rate)
            for each in _RATES:
                self._add(each, truth, after, each)
        for each in _RATES:
            self._add(f"{each}_vs_float", before, after, each)
        edits, lengths = np.transpose(self._counts[f"{rate}_vs_float"][-step.batch.samples :])
        return edits / np.maximum(lengths, 1)

    def result(self) -> Result:
        counts = {name: np.array(each) for name, each in self._counts.items()}
        metrics = {name: _rate(x.sum(axis=0)) for name, x in counts.items() if name != "float"}
        figure, by_truth = self._examiner.criterion.figure, self._examiner.by_truth
        terms = counts[figure]
        if by_truth:
            terms[:, 0] -= counts["float"][:, 0]
        interval = intervals.of_statistic(_rate, terms)
        return Result(
            metrics, _rate(terms.sum(axis=0)), interval, metrics[figure] if by_truth else None
        )

    def _add(self, name: str, references: list[str], texts: list[str], rate: str) -> None:
        pairs = zip(references, texts, strict=True)
        self._counts.setdefault(name, []).extend(count_errors(*pair, rate)[:2] for pair in pairs)


def _rate(sums: np.ndarray) -> float:
    edits, length = sums
    return float(edits / max(length, 1))
