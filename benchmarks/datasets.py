"""The reference models' data: photos, sentences, and those sentences read aloud."""

import io
import subprocess
import wave
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import calib

_SENTENCE_BATCH = 8


class Load(Protocol):
    def __call__(self, data: Path, split: str, limit: int | None = None) -> calib.DataLoader: ...


def images(**preprocess: Any) -> Load:
    def load(data: Path, split: str, limit: int | None = None) -> calib.DataLoader:
        steps = calib.Preprocess(**preprocess)
        return calib.image_folder(data / "imagenet-sample" / split, preprocess=steps, limit=limit)

    return load


def sentences(model: str) -> Load:
    """As the model's tokenizer encodes them, padded to the longest of each batch."""

    def load(data: Path, split: str, limit: int | None = None) -> calib.DataLoader:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model)
        texts, labels = _sst2(data, split, limit)
        batches = [
            tokenizer(texts[start : start + _SENTENCE_BATCH], padding=True, return_tensors="np")
            for start in range(0, len(texts), _SENTENCE_BATCH)
        ]
        return calib.as_loader(batches, inputs=["input_ids", "attention_mask"], labels=labels)

    return load


def joined_sentences(data: Path, split: str, count: int) -> list[str]:
    """Texts of so many sentences each."""
    texts = _sst2(data, split, None)[0]
    return [" ".join(texts[start : start + count]) for start in range(0, len(texts), count)]


def speech(model: str) -> Load:
    """As the model's spectrograms, one to a batch: attention over one already takes 54 MB."""
    return lambda data, split, limit=None: _Spectrograms(model, _sst2(data, split, limit)[0])


class _Spectrograms(calib.DataLoader):
    def __init__(self, model: str, texts: list[str]) -> None:
        from transformers import AutoFeatureExtractor

        self._extract, self._texts = AutoFeatureExtractor.from_pretrained(model), texts

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        rate = self._extract.sampling_rate
        for text in self._texts:
            sound = _read_aloud(text, rate)
            yield [self._extract(sound, sampling_rate=rate, return_tensors="np").input_features]


def single_samples(
    batches: Iterable[Sequence[np.ndarray]], shapes: Sequence[tuple[int, ...]]
) -> Iterator[list[np.ndarray]]:
    """One at a time, and sentences masked out to one length, so that one build serves them all."""
    for batch in batches:
        for sample in zip(*batch, strict=True):
            yield [
                np.pad(x[None], [(0, n) for n in np.subtract(shape, (1, *x.shape))])
                for x, shape in zip(sample, shapes, strict=True)
            ]


def _sst2(data: Path, split: str, limit: int | None) -> tuple[list[str], np.ndarray]:
    lines = (data / "sst2" / f"{split}.tsv").read_text(encoding="utf-8").splitlines()[:limit]
    texts, labels = zip(*(line.rsplit("\t", 1) for line in lines), strict=True)
    return list(texts), np.array(labels, np.int64)


def _read_aloud(text: str, rate: int) -> np.ndarray:
    from scipy.signal import resample_poly

    command = ["espeak-ng", "--stdin", "--stdout"]
    spoken = subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True)
    with wave.open(io.BytesIO(spoken.stdout)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 2**15
        return resample_poly(samples, rate, sound.getframerate())
