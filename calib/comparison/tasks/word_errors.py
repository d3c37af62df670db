"""Counting the words and characters that a transcript gets wrong, with jiwer."""

from __future__ import annotations

import unicodedata
from functools import cache
from typing import Any, NamedTuple

from calib.errors import OptionError, how_to_install

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class Errors(NamedTuple):
    """An error rate is the edits of all samples over all their words, or characters."""

    edits: int
    length: int  # Of the reference.
    hits: int


def count_errors(reference: str, hypothesis: str, rate: str) -> Errors:
    """`rate` is "wer" for words, or "cer" for characters."""
    if not reference:  # As for silence. Older releases of jiwer refuse it.
        return Errors(len(hypothesis.split() if rate == "wer" else hypothesis), 0, 0)
    process = jiwer().process_words if rate == "wer" else jiwer().process_characters
    found = process(reference, hypothesis)
    missed = found.substitutions + found.deletions
    return Errors(missed + found.insertions, missed + found.hits, found.hits)


def plain(text: str) -> str:
    """In lower case and without punctuation, since neither is spoken."""
    return str(_normaliser()(unicodedata.normalize("NFKC", text)))


def lacks_spaces(text: str) -> bool:
    """Whether it is mostly in a script that puts no spaces between words."""
    unspaced = sum(unicodedata.name(each, "").startswith(_UNSPACED_SCRIPTS) for each in text)
    return 2 * unspaced > len(text)


def jiwer() -> Any:
    try:
        import jiwer
    except ImportError as error:
        remedy = how_to_install("transcription")
        raise OptionError(f"the task transcription needs jiwer; {remedy}") from error
    return jiwer


@cache
def _normaliser() -> Any:
    return jiwer().Compose([jiwer().ToLowerCase(), jiwer().RemovePunctuation()])
