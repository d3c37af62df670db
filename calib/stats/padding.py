"""Leaving out the padding: the tokens that a mask hides, and the rows that fill a fixed batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from calib.data import Batch
from calib.data.batch import batch_dimension
from calib.data.rebatch import fit_batch
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.rules import as_layer
from calib.graph.session import Session
from calib.stats.experiment import token_layouts
from calib.stats.layout import Layout
from calib.stats.masks import Mask, possible_masks


@dataclass(frozen=True)
class Padding:
    """Where the tensors of one model hold padding. `find_padding` makes it."""

    fixed_batch: int | None = None
    layouts: Mapping[str, tuple[Mask, Layout]] = field(default_factory=dict)

    def extended(self, sources: Mapping[str, str]) -> Padding:
        """A copy that also covers new tensors, each laid out like its source in `sources`."""
        new = {name: self.layouts[x] for name, x in sources.items() if x in self.layouts}
        return replace(self, layouts={**self.layouts, **new})

    def drop_from(self, batch: Batch, name: str, values: np.ndarray) -> np.ndarray:
        """Remove the padding from values that are laid out like the batch's tensor `name`."""
        if (real := self._real(batch, name, values)) is not None:
            return self.layouts[name][1].packed(values, real)
        return values[: batch.samples] if values.shape[:1] == (self.fixed_batch,) else values

    def blank(self, batch: Batch, name: str, values: np.ndarray) -> np.ndarray:
        """The values with their shape kept, and padded tokens set to -inf (or 0, for integers)."""
        if (real := self._real(batch, name, values)) is None:
            return values
        return np.where(real, values, values.dtype.type(-np.inf if values.dtype.kind == "f" else 0))

    def masks_of(self, batch: Batch) -> Batch:
        """The batch with only its masks, which are small and enough to locate its padding."""
        kept = {mask.position for mask, _ in self.layouts.values()}
        inputs = [x if index in kept else np.zeros(0) for index, x in enumerate(batch.inputs)]
        return Batch(inputs, None, batch.samples)

    def _real(self, batch: Batch, name: str, values: np.ndarray) -> np.ndarray | None:
        if name not in self.layouts:
            return None
        mask, layout = self.layouts[name]
        real = mask.real(batch.inputs)
        if len(real) == self.fixed_batch:
            real[batch.samples :] = False
            # Filler rows are gone.
            if layout.samples == (0, False) and len(values) == batch.samples:
                real = real[: batch.samples]
        return layout.real(values.shape, real)


def may_be_padded(model: Model, batch: Batch) -> bool:
    """Whether the batch has filler rows, or an input that may be a mask that hides something."""
    masks = possible_masks(batch, model.inputs)
    rows = batch_dimension(model.inputs)
    is_filled = isinstance(rows, int) and batch.samples != rows
    return is_filled or not all(mask.real(batch.inputs).all() for mask in masks)


def find_padding(
    model: Model,
    batches: Iterable[Batch],
    names: Sequence[str] | None = None,
    session: Session | None = None,
) -> Padding:
    """Where the named tensors (by default, all) hold padding.

    The model runs only if an input looks like a mask. A given `session` must return the named
    tensors and then the remaining outputs.
    """
    graph, rows = model.onnx.graph, batch_dimension(model.inputs)
    if names is None:
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        names = [name_of(value) for value in values if value.uses()]
    outputs = [name_of(value) for value in graph.outputs]
    names = list(dict.fromkeys([*names, *outputs]))
    layouts: dict[str, tuple[Mask, Layout]] = {}
    batch = next(fit_batch(next(iter(batches)), model.inputs)) if len(model.inputs) > 1 else None
    if batch and (masks := list(possible_masks(batch, model.inputs))):
        with ExitStack() as resources:
            opened = session or resources.enter_context(Session(model.onnx, names))

            def run(inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
                results = dict(zip(names, opened(inputs), strict=True))
                # Older runtimes give an input back as a view that does not keep it alive.
                fed = zip(model.inputs, inputs, strict=True)
                results |= {spec.name: x for spec, x in fed if spec.name in results}
                return {name: x for name, x in results.items() if _is_numeric(x)}

            for mask in masks:
                for name, layout in token_layouts(run, outputs, mask, batch, model.inputs).items():
                    layouts.setdefault(name, (mask, layout))
        _keep_channels_whole(model, layouts)
    return Padding(rows if isinstance(rows, int) else None, layouts)


def _is_numeric(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind in "biuf"


def _keep_channels_whole(model: Model, layouts: dict[str, tuple[Mask, Layout]]) -> None:
    """Keep the padding for layers that mix tokens, since they have a weight for every position."""
    for layer in filter(None, map(as_layer, model.onnx.graph)):
        name, shape = name_of(layer.input), layer.input.shape
        if name in layouts and shape is not None:
            channels = len(shape) - 1 - layer.spatial_axes
            if any(place.axis == channels for place in layouts[name][1].tokens):
                del layouts[name]
