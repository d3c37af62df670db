"""Splitting evaluation data into a half to search on and a half to judge on."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np

from calib.comparison.samples import Samples
from calib.data import Batch
from calib.data.spool import Spool
from calib.errors import DataError


class Half(Samples):
    """Some batches of the whole, kept on disk so that no trial decodes them again."""

    def __init__(self, whole: Samples, spool: Spool) -> None:
        vars(self).update(vars(whole))
        self.count, self._spool = 0, spool

    def append(self, batch: Batch) -> None:
        self._spool.append(batch)
        self.count += batch.samples

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._spool)


def split(whole: Samples, resources: ExitStack) -> tuple[Half, Half]:
    """Split the batches in two. Each pair is split at random, as the data may be sorted."""
    halves = [Half(whole, resources.enter_context(closing(Spool(bounded=True)))) for _ in range(2)]
    coin, side = np.random.default_rng(0), 0
    for number, batch in enumerate(whole):
        side = 1 - side if number % 2 else int(coin.integers(2))
        halves[side].append(batch)
    if not all(half.count for half in halves):
        raise DataError(
            "tuning needs at least two batches, one to search on and one to judge on; "
            f"the data makes only one, of {whole.count}"
        )
    return halves[0], halves[1]
