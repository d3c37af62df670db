"""What a task gets to see: the float model's whole run, and then each row's batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from calib.data import Batch
from calib.errors import BackendError, DataError
from calib.huggingface.card import Card
from calib.signature import TensorSpec
from calib.stats.padding import Padding

_LABELS_SHOWN = 80  # Characters.


@dataclass(frozen=True)
class Step:
    """One batch, with what a row and the float model made of it."""

    batch: Batch  # The inputs and the labels, if any.
    outputs: list[np.ndarray]
    reference: list[np.ndarray]
    names: Sequence[str]  # Of the outputs.
    start: int = 0  # How many samples came before.
    padding: Padding = field(default_factory=Padding)

    def without_labels(self) -> Step:
        return replace(self, batch=replace(self.batch, labels=None))

    def blanked(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The row's and the float model's output, with -inf (or 0) at tokens that a mask hides."""
        name = self.names[position]
        return (
            self.padding.blank(self.batch, name, self.outputs[position]),
            self.padding.blank(self.batch, name, self.reference[position]),
        )

    def alike(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The same, for an output whose shape must not change. If it does, the row fails."""
        got, wanted = self.blanked(position)
        if got.shape != wanted.shape:
            raise BackendError(
                f"its output {self.names[position]!r} has shape {list(got.shape)},"
                f" and FP32's has {list(wanted.shape)}"
            )
        return got, wanted


@dataclass(frozen=True)
class FloatRun:
    """The float model on all samples, as steps that can be read again and again from disk."""

    steps: Callable[[], Iterator[Step]]
    names: Sequence[str]  # Of the outputs.
    samples: int
    labelled: bool
    inputs: Sequence[TensorSpec] = ()
    card: Card | None = None  # Of a Hugging Face model.

    def __iter__(self) -> Iterator[Step]:
        return self.steps()

    @cached_property
    def first(self) -> Step:
        return next(iter(self))

    def misfit(self, task: str, needs: str) -> DataError:
        """The error for outputs or labels that a task cannot read. It shows both."""
        return DataError(f"the task {task} needs {needs}. {self.shapes}")

    @property
    def shapes(self) -> str:
        """A sentence on the outputs and the labels."""
        shapes = ", ".join(
            f"{name!r} {output.dtype} {list(output.shape)}"
            for name, output in zip(self.names, self.first.reference, strict=True)
        )
        return (
            f"For a batch of {self.first.batch.samples}, the outputs are {shapes},"
            f" and {_describe(self.first.batch.labels)}"
        )


def _describe(labels: np.ndarray | None) -> str:
    if labels is None:
        return "there are no labels"
    first = " ".join(str(np.atleast_1d(labels)[0]).split())
    if len(first) > _LABELS_SHOWN:
        first = first[:_LABELS_SHOWN] + "..."
    return f"the labels are {labels.dtype.name} {list(labels.shape)}, starting with {first}"
