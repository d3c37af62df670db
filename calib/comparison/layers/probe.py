"""The running graphs that show each layer's error, and what any error does to the outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib import progress
from calib.calibration import probes
from calib.comparison.records import bounded
from calib.comparison.samples import Samples
from calib.data import Batch
from calib.errors import ModelError
from calib.graph import Model
from calib.graph.editing import name_of
from calib.graph.recurrent import as_any_layer
from calib.graph.rules import Layer
from calib.graph.session import Session
from calib.metrics import Sqnr
from calib.plan.plan import Plan
from calib.refine.adjustments import Adjustments
from calib.stats.padding import find_padding


class Seen(NamedTuple):
    """One layer's tensors for one batch. A layer with no integer form has no `rounded` result."""

    input: np.ndarray
    exact: np.ndarray
    rounded: np.ndarray | None

    @property
    def error(self) -> np.ndarray:
        zeros, is_finite = np.zeros_like(self.exact), np.isfinite(self.exact)
        return (
            zeros
            if self.rounded is None
            else np.subtract(self.rounded, self.exact, out=zeros, where=is_finite)
        )


@dataclass
class Effect:
    """The SQNR of the worst output, over the batches so far."""

    by_position: dict[int, Sqnr] = field(default_factory=dict)

    def update(self, outputs: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> None:
        # The numbers of classes are no signal, so they count only where there is nothing else.
        kinds = "f" if any(each.dtype.kind == "f" for each in wanted) else "biu"
        for position, (output, reference) in enumerate(zip(outputs, wanted, strict=True)):
            if reference.dtype.kind not in kinds:
                continue
            # Other shapes, as when a detector finds other boxes, count as all signal lost.
            comparable = output if output.shape == reference.shape else np.zeros_like(reference)
            self.by_position.setdefault(position, Sqnr()).update(comparable, reference)

    @property
    def value(self) -> float | None:
        ratios = (ratio.value for ratio in self.by_position.values())
        return bounded(min((each for each in ratios if each is not None), default=None))


class Probe:
    """Runs `floats`, the model as refinement rescaled it. Its sessions close with `resources`."""

    def __init__(
        self,
        model: Model,
        floats: ir.Model,
        plan: Plan,
        adjustments: Adjustments,
        samples: Samples,
        enough: int | None,
        resources: ExitStack,
    ) -> None:
        self._samples, self._wanted = samples, min(samples.count, enough or samples.count)
        twinned, self.twins = probes.with_twins(floats, plan, adjustments)
        self.layers = {name_of(x.node): x for x in map(as_any_layer, floats.graph) if x}
        names = [name for layer in self.layers.values() for name in _float_tensors(layer)]
        self._names = list(dict.fromkeys([*names, *(x.result for x in self.twins.values())]))
        self._outputs = [spec.name for spec in model.outputs]
        self._padding = find_padding(replace(model, onnx=floats), samples, names)
        disturbed = probes.with_error_inputs(floats, list(self.twins))
        # Unoptimised, so that Q/DQ means what it says on every CPU.
        self._look_inside = resources.enter_context(Session(twinned, self._names, optimise=False))
        self._disturbed = resources.enter_context(Session(disturbed, self._outputs))
        self._reference = resources.enter_context(_open_reference(model, self._outputs))

    def batches(self, activity: str) -> Iterator[tuple[Batch, dict[str, Seen]]]:
        """As many as hold enough samples, each with the tensors of every layer."""
        remaining = self._wanted
        with progress.task(activity, remaining) as task:
            for batch in self._samples:
                tensors = dict(zip(self._names, self._look_inside(batch.inputs), strict=True))
                results = {name: tensors[twin.result] for name, twin in self.twins.items()}
                seen = {}
                for name, layer in self.layers.items():
                    x, y = _float_tensors(layer)
                    seen[name] = Seen(tensors[x], tensors[y], results.get(name))
                yield batch, seen
                task.advance(batch.samples)
                if (remaining := remaining - batch.samples) <= 0:
                    return

    def without_padding(self, batch: Batch, layer: str, seen: Seen) -> Seen:
        (x, y), drop = _float_tensors(self.layers[layer]), self._padding.drop_from
        rounded = None if seen.rounded is None else drop(batch, y, seen.rounded)
        return Seen(drop(batch, x, seen.input), drop(batch, y, seen.exact), rounded)

    def float_outputs(self, batch: Batch) -> list[np.ndarray]:
        return self._real_outputs(batch, self._reference(batch.inputs))

    def outputs_with(self, batch: Batch, layer: str, error: np.ndarray) -> list[np.ndarray]:
        """The model's outputs if this error is added to one layer's result."""
        errors = [error if name == layer else probes.NO_ERROR for name in self.twins]
        return self._real_outputs(batch, self._disturbed([*batch.inputs, *errors]))

    def _real_outputs(self, batch: Batch, outputs: list[np.ndarray]) -> list[np.ndarray]:
        named = zip(self._outputs, outputs, strict=True)
        return [self._padding.drop_from(batch, name, output) for name, output in named]


def _float_tensors(layer: Layer) -> tuple[str, str]:
    return name_of(layer.input), name_of(probes.result_of(layer))


def _open_reference(model: Model, outputs: Sequence[str]) -> Session:
    """The user's own graph, unless it runs only once it is normalised."""
    try:
        return Session(model.original(), outputs)
    except ModelError:
        return Session(model.onnx, outputs)
