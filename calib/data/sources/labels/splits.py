"""Recognise the folders of a data set's splits, which are not classes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from calib.errors import DataError

_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?|calib(ration)?)"
    r"(?=(set|data)?(?![a-z]))",
    re.IGNORECASE,
)


def refuse_splits(folder: Path, subfolders: Iterable[str]) -> None:
    """One `train` may be a class of vehicles. Two names that differ only in the split are not."""
    alike = defaultdict(list)
    for name in sorted(subfolders):
        if _SPLIT.search(name):
            alike[_SPLIT.sub("", name, count=1).lower()].append(name)
    if splits := next((names for names in alike.values() if len(names) > 1), None):
        raise DataError(
            f"{folder} holds the splits {', '.join(splits)}, which are not classes. "
            f"Which split is meant? Give its folder, such as {folder / splits[-1]}."
        )


def is_training(folders: Sequence[str]) -> bool | None:
    """Whether a path ends in a training split or in a held-out one; `None` if it does not say."""
    for name in reversed(folders[-2:]):
        if _SPLIT.fullmatch(name) and not name.lower().startswith("calib"):
            return name.lower().startswith("train")
    return None
