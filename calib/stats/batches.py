"""Running each batch, in lanes side by side, and adding up what each run shows."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib import progress
from calib.cpus import usable_cpus
from calib.data import Batch, Recording
from calib.data.prefetch import prefetched
from calib.errors import DataError
from calib.signature import TensorSpec
from calib.stats.pace import MOST_THREADS, Pace, find_pace
from calib.stats.padding import Padding
from calib.stats.reduction import Reduction, Summary
from calib.stats.runs import BYTES_PER_RUN, Run, runs
from calib.stats.tensor import TensorStatistics


class _Place(NamedTuple):
    """The batch that a run belongs to."""

    number: int
    weight: int  # In an average of the batches.


_Piece = tuple[_Place, list[np.ndarray], float]  # With a run's inputs, and how much it counts.


def measure_batches(
    run: Run,
    specs: Sequence[TensorSpec],
    recording: Recording,
    incidental: Collection[str] = (),
    may_hold_nan: Collection[str] = (),
    makers: Mapping[str, ir.Node] | None = None,
    padding: Padding | None = None,
    pace: Pace | None = None,
    together: bool = False,
) -> Iterator[dict[str, TensorStatistics]]:
    """Yield the statistics of the tensors that `run` returns: of each batch, or of all `together`.

    Sequences have rare outliers that matter, so only the `incidental` ones are subsampled.
    """
    most, lanes = pace or find_pace(run, specs, recording, BYTES_PER_RUN)

    def summarise(piece: _Piece) -> tuple[_Place, dict[str, Summary]]:
        place, inputs, weight = piece
        tensors, whole = run(inputs), Batch(inputs, None, (padding and padding.fixed_batch) or 0)

        def summary(name: str) -> Summary:
            values, rank = tensors[name], 3 if name in incidental else 4
            if padding is None or name not in padding.layouts:
                return Summary.of(values, weight, rank)
            # The rows that fill a fixed batch are left to `runs`.
            real = Summary.of(padding.drop_from(whole, name, values), weight, rank)
            # The model may rely on an infinity to mask the padding, and quantization would lose it.
            return real._replace(has_infinity=not np.isfinite(values).all())

        each = map if lanes > 1 else threads.map  # Other lanes keep the other cores busy.
        return place, dict(zip(tensors, each(summary, tensors), strict=True))

    pieces = (
        (_Place(number, batch.samples if recording.batched else 1), *each)
        for number, batch in enumerate(recording, start=1)
        for each in runs(batch, specs, most)
    )
    reductions = defaultdict[str, Reduction](Reduction)
    done = (summarise(piece) for piece in pieces)  # Some models must stay on the caller's thread.
    if lanes > 1:
        done = prefetched(summarise, pieces, workers=lanes, ahead=lanes + 1)
    with (
        ThreadPoolExecutor(min(usable_cpus(), MOST_THREADS)) as threads,
        closing(done),
        progress.task("Calibrating", recording.num_batches) as task,
    ):
        for place, of_batch in groupby(done, key=lambda result: result[0]):
            for _, summaries in of_batch:
                with_nan = [name for name, summary in summaries.items() if summary.has_nan]
                if any(name not in may_hold_nan for name in with_nan):
                    raise _nan_error(with_nan[0], place.number, (makers or {}).get(with_nan[0]))
                for name, summary in summaries.items():
                    reductions[name].add(summary)
            for reduction in reductions.values():
                reduction.end_batch(place.weight)
            if not together or place.number == recording.num_batches:
                yield {name: reductions.pop(name).statistics() for name in list(reductions)}
            task.advance()


def _nan_error(tensor: str, batch: int, maker: ir.Node | None) -> DataError:
    origin = f", from {maker.op_type} {maker.name!r}" if maker else ""
    return DataError(
        f"tensor {tensor!r} holds NaN in batch {batch}{origin}; check the data's preprocessing, "
        "and that the float model runs on it"
    )
