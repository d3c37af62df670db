"""The user's texts or clips, one at a time, as a model's inputs."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.tensors import to_array
from calib.data.transcripts import TEXT_KEYS as TRANSCRIPT_KEYS
from calib.errors import DataError, check_count
from calib.huggingface import audio
from calib.huggingface.card import Card, main_input
from calib.huggingface.steps import Arrays
from calib.huggingface.text_files import TEXT_SUFFIXES, files_in, read_texts

LABELS = "labels"
_TEXT_KEYS = ("text", "sentence", "prompt", "messages")
_ANSWER_KEYS = ("target", "text_target", "summary")


def read_samples(card: Card, data: Any, limit: int | None) -> Iterator[Arrays]:
    """Each sample's inputs, without a batch axis or padding, and with its label if it has one."""
    check_count("limit", limit, optional=True)
    noun, samples = "Clip" if card.takes_audio else "Text", items_of(card, data)
    encoded = (_encode(card, each, f"{noun} {number}") for number, each in enumerate(samples, 1))
    first = next(rows := islice(chain.from_iterable(encoded), limit), None)
    if first is None:
        raise DataError(f"The data holds no {noun.lower()}s.")
    return chain([first], rows)


def holds_texts_or_clips(data: Any) -> tuple[bool, Any]:
    """Whether the data is not tensors, and the data from its start."""
    if isinstance(data, str | os.PathLike):
        path, suffixes = Path(data), (*TEXT_SUFFIXES, *audio.SUFFIXES)
        if not path.is_dir():
            return path.suffix.lower() in suffixes, data
        others = [file for file in files_in(path) if file.suffix.lower() not in suffixes]
        return bool(files_in(path, audio.SUFFIXES)) or not others, data
    if isinstance(data, Iterator):
        head = list(islice(data, 1))
        return any(map(_is_raw, head)), chain(head, data) if head else data
    if isinstance(data, np.ndarray):
        return data.dtype.kind in "OU", data
    is_table = hasattr(data, "column_names") or hasattr(data, "iloc")
    if not isinstance(data, Sequence) and not is_table:
        return False, data
    return any(map(_is_raw, islice(data, 1))), data


def _is_raw(item: Any) -> bool:
    """A batch has two axes or more. A waveform has one."""
    if isinstance(item, Mapping):
        has_tensors = any(key in item for key in ("input_ids", "input_features", "input_values"))
        return not has_tensors and any(
            key in item for key in (*_TEXT_KEYS, "audio", "array", "role")
        )
    if isinstance(item, tuple | list):
        if len(item) == 2 and isinstance(item[1], str):  # A clip and its transcript, or two texts.
            return _is_raw(item[0])
        is_clip = len(item) == 2 and any(isinstance(each, int) and each > 1000 for each in item)
        return any(isinstance(x, str | Mapping) and _is_raw(x) for x in item[:1]) or (
            is_clip and any(map(_is_raw, item))
        )
    is_wave = getattr(item, "ndim", 0) == 1 and re.search("float|int16", str(item.dtype))
    return bool(is_wave) or isinstance(item, str | os.PathLike)


def label_key(card: Card) -> str | None:
    """Where a sample has its label. A language model's texts have none."""
    if card.task == "language":
        return _ANSWER_KEYS[0] if card.config.is_encoder_decoder else None
    return TRANSCRIPT_KEYS[0] if card.task == "transcription" else "label"


def items_of(card: Card, data: Any) -> Iterable[Any]:
    """The samples as the user has them."""
    if isinstance(data, str | os.PathLike):
        if not card.takes_audio:
            return read_texts(Path(data))
        return files_in(Path(data), audio.SUFFIXES) if Path(data).is_dir() else [data]
    if isinstance(data, Mapping) or (card.takes_audio and getattr(data, "ndim", 0) == 1):
        return data if getattr(data, "dtype", None) == np.dtype(object) else [data]
    if not isinstance(data, Iterable) or hasattr(data, "columns"):
        raise DataError(
            f"The data is a {type(data).__name__}. Give a list of texts or clips, or their file "
            "or folder."
        )
    return data


def _encode(card: Card, item: Any, what: str) -> list[Arrays]:
    if card.takes_audio and isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], str):
        item = {"audio": item[0], "text": item[1]}
    label: Arrays = {}
    if isinstance(item, Mapping):
        if main_input(card.architecture) in item:
            return _rows(card, item, what)
        label = _label(card, _given_label(card, item))
    if card.takes_audio:
        clip = item.get("audio", item) if isinstance(item, Mapping) else item
        what = f"The clip {clip}" if isinstance(clip, str | os.PathLike) else what
        wave = audio.read_clip(clip, card.feature_extractor, what)
        made = audio.features(card.feature_extractor, [wave])
        return [{name: values[0] for name, values in made.items()} | label]
    row = _tokenize(card, item, what)
    return [_checked(card, row, what) | label] if row["input_ids"].size else []  # A blank line.


def _given_label(card: Card, item: Mapping[str, Any]) -> Any:
    others = {"text": (*TRANSCRIPT_KEYS, "label"), "target": _ANSWER_KEYS, "label": ("label",)}
    keys = (*others[key], LABELS) if (key := label_key(card)) else ()
    return next((item[each] for each in keys if each in item), None)


def _label(card: Card, label: Any) -> Arrays:
    """A file may spell a class "1" or 1.0. Data sets give -1 where they keep it secret."""
    if card.gives_text:
        return {LABELS: np.array(label)} if np.asarray(label).dtype.kind == "U" else {}
    with suppress(TypeError, ValueError):
        number = float(label)
        if card.task == "regression":
            return {LABELS: np.array(number)}
        if number.is_integer() and 0 <= number < 2**31:
            return {LABELS: np.array(int(number))}
    return {}


def _tokenize(card: Card, item: Any, what: str) -> Arrays:
    if isinstance(item, Mapping):
        if not (keys := [key for key in _TEXT_KEYS if key in item]):
            raise DataError(f"{what} has none of the keys {list(_TEXT_KEYS)}: {list(item)}.")
        item = (item[keys[0]], item["text_pair"]) if "text_pair" in item else item[keys[0]]
    parts = list(item) if isinstance(item, tuple | list) else [item]
    if parts and all(isinstance(each, Mapping) for each in parts):
        if not card.tokenizer.chat_template:
            raise DataError(f"{what} is a chat, and {card.name} has no chat template.")
        made = card.tokenizer.apply_chat_template(parts, return_dict=True)
    elif len(parts) in (1, 2) and all(isinstance(each, str) for each in parts):
        made = card.tokenizer(card.prompt + parts[0], *parts[1:], truncation=False, verbose=False)
    else:
        raise DataError(f"{what} is a {type(item).__name__}, not a string, a pair or a chat.")
    return {name: np.array(values, np.int64) for name, values in made.items()}


def _rows(card: Card, batch: Mapping[str, Any], what: str) -> list[Arrays]:
    """The samples in what a tokenizer or a processor has made already."""
    main = main_input(card.architecture)
    known = (main, "attention_mask", "token_type_ids")
    arrays = {name: to_array(batch[name], f"{name!r}") for name in known if name in batch}
    if arrays[main].ndim == (2 if main == "input_features" else 1):
        arrays = {name: values[None] for name, values in arrays.items()}
    rows = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    if not card.takes_audio:
        rows = [_checked(card, _unpadded(row), what) for row in rows]
    labels = np.asarray(_given_label(card, batch))
    if labels.ndim < 2 and labels.size == len(rows):
        return [row | _label(card, x) for row, x in zip(rows, labels.flat, strict=True)]
    return rows


def _unpadded(row: Arrays) -> Arrays:
    real = row.get("attention_mask", np.ones_like(row["input_ids"])) != 0
    return {name: values[real] for name, values in row.items()}


def _checked(card: Card, row: Arrays, what: str) -> Arrays:
    tokens, config = row["input_ids"], card.config.get_text_config()
    if not len(tokens):
        raise DataError(f"{what} is empty.")
    is_decoder = card.generates and not card.config.is_encoder_decoder
    context = card.decoder_context if is_decoder else card.encoder_context
    card.check_length(what, len(tokens), context)
    if tokens.max() >= (known := getattr(config, "vocab_size", np.inf)):
        raise DataError(
            f"{what} has the token {tokens.max()}, and {card.name} knows {known}. "
            "Is the tokenizer the model's own?"
        )
    return row
