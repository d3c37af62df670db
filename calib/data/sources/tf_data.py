"""`tf.data` datasets. TensorFlow is never imported: its users already have.

A dataset does not say whether its elements are samples or batches. Its stages usually show it;
failing that the model's ranks do, and failing that the shapes of the elements.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from calib.data.sources.base import Request, Source, is_instance
from calib.data.sources.samples import in_batches

_Shapes = list[list[int | None]]


def is_dataset(data: Any) -> bool:
    return is_instance(data, "tensorflow", "data.Dataset")


def open_dataset(dataset: Any, request: Request) -> Source:
    stages = list(_stages(dataset))
    count = int(dataset.cardinality())
    known = count if count >= 0 else None  # Endless and unknown are negative.
    shuffled = any("Shuffle" in type(stage).__name__ for stage in stages)
    batches = Source(lambda: dataset, num_batches=known, ends_with_labels=True, shuffled=shuffled)
    samples = replace(
        batches,
        batches=lambda: in_batches(dataset, request.batch_size),
        batch_size=request.batch_size,
        num_batches=None,
        num_samples=known,
    )
    for stage in stages:
        if "Unbatch" in type(stage).__name__:
            return samples
        if "Batch" in type(stage).__name__:
            size = getattr(stage, "_batch_size", None)
            return replace(batches, batch_size=None if size is None else int(size))

    shapes = _shapes(dataset)
    if not shapes:
        return samples
    rank = max(map(len, shapes))
    guess = batches if _look_batched(shapes) else samples
    return replace(guess, by_model_rank={rank: batches, rank + 1: samples} if all(shapes) else {})


def _stages(dataset: Any) -> Iterator[Any]:
    """The pipeline, from its last stage back to its first."""
    yield dataset
    for earlier in getattr(dataset, "_inputs", list)():
        yield from _stages(earlier)


def _shapes(dataset: Any) -> _Shapes:
    """The shapes of an element's fields, where their rank is known."""
    specs = sys.modules["tensorflow"].nest.flatten(dataset.element_spec)
    shapes = [spec.shape for spec in specs if hasattr(spec, "shape")]
    return [shape.as_list() for shape in shapes if shape.rank is not None]


def _look_batched(shapes: _Shapes) -> bool:
    """Whether all fields share an axis 0 that is free, or that a vector of labels has too."""
    ranks = {len(shape) for shape in shapes}
    if 0 in ranks or ranks == {1} or len({shape[0] for shape in shapes}) > 1:
        return False
    return shapes[0][0] is None or 1 in ranks
