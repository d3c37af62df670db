"""A folder in which each `.npy` or `.npz` file is one sample."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.sources.base import Request, Source
from calib.data.sources.labels.folder import label_files
from calib.data.sources.numpy_files import StoredArray, is_unnamed, open_npy, open_npz
from calib.data.sources.samples import stack
from calib.data.sources.sampling import Read, indexed_source
from calib.errors import DataError

_ADVICE = "Each file of a folder is one sample. Use batch_size=1, or give the one file of samples."


def open_folder(folder: Path, files: list[Path], request: Request, seed: int) -> Source:
    files, labels = label_files(folder, files, request.label_list)

    def read(rows: np.ndarray, *, has_batch_axis: bool) -> Iterator[Any]:
        for start in range(0, len(rows), request.batch_size):
            group = [files[row] for row in rows[start : start + request.batch_size]]
            yield _batch(group, request, has_batch_axis)

    stacked, joined = partial(read, has_batch_axis=False), partial(read, has_batch_axis=True)
    usual = stacked
    by_rank: dict[int, Read] = {}
    shapes = [array.shape for array in _open(files[0], request).values() if array.shape]
    if shapes and all(shape[0] == 1 for shape in shapes):
        # An axis of one is a batch axis or a channel, and the model decides. Without a model,
        # [1, 3, 224, 224] and [1, 128] look like batches, and [1, 28, 28] like a grey image.
        rank = max(map(len, shapes))
        by_rank = {rank: joined, rank + 1: stacked}
        usual = stacked if rank in (1, 3) else joined
    source = indexed_source(
        usual, len(files), labels, request.batch_size, seed=seed, by_model_rank=by_rank
    )
    return replace(source, files=files)


def _open(path: Path, request: Request) -> dict[str, StoredArray]:
    return {"arr_0": open_npy(path)} if path.suffix.lower() == ".npy" else open_npz(path, request)


def _batch(files: list[Path], request: Request, has_batch_axis: bool) -> Any:
    samples = [_sample(path, request, has_batch_axis) for path in files]
    for path, sample in zip(files, samples, strict=True):
        if sample.keys() != samples[0].keys():
            raise DataError(
                f"{files[0]} and {path} hold different arrays: "
                f"{list(samples[0])} and {list(sample)}."
            )
    batch = {key: stack([sample[key] for sample in samples], files, _ADVICE) for key in samples[0]}
    if request.keys is not None or not is_unnamed(batch):
        return batch
    arrays = list(batch.values())
    return arrays[0] if len(arrays) == 1 else arrays


def _sample(path: Path, request: Request, has_batch_axis: bool) -> dict[str, np.ndarray]:
    return {
        key: array[0 if has_batch_axis and array.shape[:1] == (1,) else ...]
        for key, array in _open(path, request).items()
    }
