"""The loader interface that users see and may implement."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from calib.errors import DataError


class DataLoader(ABC):
    """Batches, each a list with one array per model input. A subclass needs only `__iter__`."""

    num_batches: int | None = None

    @abstractmethod
    def __iter__(self) -> Iterator[list[np.ndarray]]: ...

    def labelled(self) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """Each batch with its labels. Override this to give a loader labels."""
        raise DataError(f"{type(self).__name__} has no labels: it does not define labelled().")


class BatchedDataLoader(DataLoader):
    """A loader whose batches hold `batch_size` samples along axis 0; the last may hold fewer."""

    batch_size: int
    num_samples: int | None = None

    @property
    def last_batch_size(self) -> int | None:
        """How many samples the last batch holds, where the number of samples is known."""
        if not self.num_samples:
            return self.num_samples
        return self.num_samples % self.batch_size or self.batch_size
