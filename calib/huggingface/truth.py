"""Giving texts or clips their labels: classes, amounts, transcripts or answers."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import zip_longest
from pathlib import Path
from typing import Any

from calib.data.sources.labels.ordered import read_labels
from calib.data.transcripts import find_transcripts, read_transcripts
from calib.errors import DataError, OptionError
from calib.huggingface.card import Card
from calib.huggingface.samples import items_of, label_key
from calib.huggingface.text_files import read_texts

_ENDED = object()


def with_truth(card: Card, data: Any, labels: Any = None) -> Any:
    """The data, with a label in each sample. Transcripts that lie among clips need no naming."""
    is_file = isinstance(labels, str | os.PathLike)
    goes_by_name = card.task == "transcription" and (is_file or labels is None)
    if goes_by_name and (clips := _clip_files(card, data)):
        labels = _transcripts(clips, data, labels)
        return clips if labels is None else list(_paired(card, clips, labels))
    if labels is None:
        return data
    if (key := label_key(card)) is None:
        raise OptionError(f"{card.name} takes no labels: each text is its own")
    if is_file:
        labels = read_labels(Path(labels), None) if key == "label" else _texts(Path(labels), key)
    if not isinstance(labels, Iterable) or isinstance(labels, Mapping):
        raise OptionError(
            f"labels must be a path, or a list in the data's order, not {labels!r:.80}"
        )
    items = items_of(card, data)
    paired = _paired(card, items, labels)
    return list(paired) if isinstance(items, Sized) else paired


def _clip_files(card: Card, data: Any) -> list[Path]:
    """Empty unless all samples are files."""
    items = items_of(card, data) if isinstance(data, str | os.PathLike | list | tuple) else []
    return list(map(Path, items)) if all(isinstance(x, str | os.PathLike) for x in items) else []


def _transcripts(clips: list[Path], data: Any, labels: Any) -> list[str] | None:
    is_folder = isinstance(data, str | os.PathLike) and Path(data).is_dir()
    clips = [clip.absolute() for clip in clips]
    root = Path(data).absolute() if is_folder else Path(os.path.commonpath(x.parent for x in clips))
    if labels is not None:
        return read_transcripts(Path(labels), clips, root)
    return find_transcripts(clips, root)


def _texts(path: Path, key: str) -> list[Any]:
    rows = read_texts(path)
    return [x.get(key, x.get("text")) if isinstance(x, Mapping) else x for x in rows]


def _paired(card: Card, items: Iterable[Any], labels: Iterable[Any]) -> Iterator[dict[Any, Any]]:
    kind, key = "audio" if card.takes_audio else "text", label_key(card)
    for number, (item, label) in enumerate(zip_longest(items, labels, fillvalue=_ENDED)):
        if item is _ENDED or label is _ENDED:
            ended, more = ("samples", "labels") if item is _ENDED else ("labels", "samples")
            raise DataError(f"There are {number} {ended}, and more {more}.")
        if key != "label" and not isinstance(label, str):
            raise DataError(f"{card.name} gives texts, and label {number + 1} is {label!r:.80}.")
        yield {**(item if isinstance(item, Mapping) else {kind: item}), key: label}
