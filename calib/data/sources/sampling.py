"""Choose some of the samples, so that a set sorted by class still shows every class."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from calib.data.sources.base import Source
from calib.errors import DataError

Read = Callable[[np.ndarray], Iterable[Any]]  # From the positions of samples to their batches.


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledSource(Source):
    """A source that `sample(count, labels)` can shrink to samples from all over it."""

    sample: Callable[[int, np.ndarray | None], Source]


def limited(source: Source, limit: int | None) -> Source:
    """A sample of `limit`, if the source can draw one. Others are left for the stream to cut."""
    if limit is None or not isinstance(source, SampledSource):
        return source
    return replace(source.sample(limit, source.labels), preprocess=source.preprocess)


def spread(total: int, labels: np.ndarray | None, count: int, seed: int) -> np.ndarray:
    """`count` rising positions: one from each class, and then in proportion to their sizes."""
    order = np.random.default_rng(seed).permutation(total)
    if labels is not None and labels.size == total:
        _, classes, sizes = np.unique(labels.ravel(), return_inverse=True, return_counts=True)
        by_class = order[np.argsort(classes[order], kind="stable")]
        ranks = np.empty(total)
        ranks[by_class] = np.arange(total) - np.repeat(sizes.cumsum() - sizes, sizes)
        shares = ranks / sizes[classes]
        order = order[np.argsort(shares[order], kind="stable")]
    return np.sort(order[:count])


def indexed_source(
    read: Read,
    total: int,
    labels: np.ndarray | None,
    batch_size: int,
    *,
    seed: int,
    repeatable: bool = False,
    by_model_rank: Mapping[int, Read] | None = None,
) -> Source:
    """A source over samples that can be read by position."""

    def over(rows: np.ndarray, labels: np.ndarray | None) -> Source:
        def sample(count: int, labels: np.ndarray | None) -> Source:
            if labels is not None and len(labels) != len(rows):
                raise DataError(f"There are {len(labels)} labels for {len(rows)} samples.")
            kept = spread(len(rows), labels, count, seed)
            return over(rows[kept], None if labels is None else labels[kept])

        return SampledSource(
            partial(read, rows),
            batch_size,
            num_samples=len(rows),
            labels=labels,
            repeatable=repeatable,
            by_model_rank={
                rank: Source(partial(other, rows), batch_size, num_samples=len(rows))
                for rank, other in (by_model_rank or {}).items()
            },
            sample=sample,
        )

    return over(np.arange(total), labels)
