"""What a source is asked for, and what it gives."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calib.data.preprocess import Preprocess

DEFAULT_BATCH_SIZE = 8


@dataclass(frozen=True)
class Request:
    """What a source needs to know before it reads anything.

    Attributes:
        batch_size: How many to group, for a source of single samples.
        keys: The only named fields that will be used, if that is known.
        label_list: The file that labels a folder.
    """

    batch_size: int
    keys: Sequence[str] | None = None
    label_list: Path | None = None


class Annotated(NamedTuple):
    """A raw batch with the boxes or masks of its images, which a `transform` is not shown."""

    raw: Any
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Source:
    """Raw batches, each an array or a list, tuple or dict of arrays, and what is known of them.

    Attributes:
        batches: Starts a pass over the data.
        labels: The labels of all samples, where those are kept apart from the batches.
        files: The file of each sample, where each has its own.
        preprocess: How the samples were made from images, if calib made them.
        ends_with_labels: Whether, by its framework's custom, a batch may end with labels.
        repeatable: Whether every pass is cheap and the same, so that nothing needs spooling.
        shuffled: Whether the order of samples is known to be random.
        why_empty: The error to show if a pass gives no samples.
        by_model_rank: For data that may hold samples or batches, how to read it, by the highest
            rank among the model's inputs.
    """

    batches: Callable[[], Iterable[Any]]
    batch_size: int | None = None
    num_batches: int | None = None
    num_samples: int | None = None
    labels: np.ndarray | None = None
    files: Sequence[Path] = ()
    preprocess: Preprocess | None = None
    ends_with_labels: bool = False
    repeatable: bool = False
    shuffled: bool = False
    why_empty: str = "The data is empty: it has no batches, or no samples in them."
    by_model_rank: Mapping[int, "Source"] = field(default_factory=dict)


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """`isinstance` without an import: whoever holds such a value has imported the module."""
    for name in class_names:
        try:
            kind = attrgetter(name)(sys.modules.get(module_name))
        except AttributeError:  # Not imported, or the user's own `datasets.py`.
            continue
        if isinstance(kind, type) and isinstance(value, kind):
            return True
    return False


def known_length(data: Any) -> int | None:
    # A torch loader defines __len__ and raises from it if its dataset has none.
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
