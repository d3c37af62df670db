"""Comparing an encoder-decoder: each row runs both graphs, on one backend at one precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from calib.backends.export import Export
from calib.backends.process import ChildRunner
from calib.calibration import Calibration
from calib.calibration.joint import JointCalibration
from calib.comparison.bench import Bench
from calib.comparison.entry import Entry
from calib.comparison.tasks import Task
from calib.errors import OptionError
from calib.huggingface import names
from calib.huggingface.steps import Graph
from calib.huggingface.whole import Whole
from calib.interface.base import Backend, Program, Runner

_MOST_TIMED_CALLS = 48  # A model may also repeat itself until its context is full.

Call = tuple[str, list[np.ndarray]]  # A graph's name, and its inputs.


def as_whole(model: Any, calibration: Calibration, task: Task | None, **for_one: Any) -> Any:
    """The model as one `Whole`, or `None` if it has one graph. Options `for_one` are refused."""
    if not isinstance(calibration, JointCalibration):
        return None
    for option in (name for name, value in for_one.items() if value):
        raise calibration.choose_one(option)
    name = task.name if task else model.card.task
    if name not in ("language", "transcription"):
        raise OptionError(
            f"{model.card.name} gives text, so its task is language or transcription, not {name}"
        )
    graphs = {graph: each.onnx_model(model) for graph, each in calibration.graphs.items()}
    return Whole(model.card, graphs, name == "transcription", getattr(task, "generate", None) or {})


@dataclass(frozen=True)
class _BothExports(Export):
    parts: Mapping[str, Export] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        return sum(each.size_bytes for each in self.parts.values())


class PairBench(Bench):
    """Its `model` is a `Whole`. The encoder's program stands for a row's two."""

    model: Any
    calibration: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exports: dict[object, Mapping[str, Export]] = {}
        self._timed: list[Call] = []
        self._benches = {  # Each graph is built as `quantize` would build it.
            name: Bench(graph, self.calibration.graphs[name], self.samples, {}, *self._settings)
            for name, graph in self.model.graphs.items()
        }

    @property
    def _settings(self) -> tuple[Any, ...]:
        return self.threads, self.timeout, self.resources

    def enter(self, *row: Any, **options: Any) -> Entry:
        entry = super().enter(*row, **options)
        if entry.program is not None and entry.row.precision == "int8":
            entry.row = replace(entry.row, **_layers(self._exports[entry.program.graph]))
        return entry

    def open_reference(self) -> Runner:
        """Every row is timed on the float model's answer, since a longer one takes longer."""
        runner = super().open_reference()
        assert isinstance(runner, _PairRunner)
        self._timed += runner.calls_for(self.samples.timed_inputs)[:_MOST_TIMED_CALLS]
        return runner

    def _export(self, backend: Backend, *how: Any, **named: Any) -> Export:
        parts = {name: each._export(backend, *how, **named) for name, each in self._benches.items()}
        first = parts[names.ENCODER]
        self._exports[first.program.graph] = parts
        return _BothExports(first.program, first.scheme, parts=parts)

    def _open(self, backend: Backend, program: Program, name: str) -> Runner:
        runners = {
            graph: self._benches[graph]._open(backend, each.program, f"{name} ({graph})")
            for graph, each in self._exports[program.graph].items()
        }
        return _PairRunner(self.model, runners, self._timed)


class _PairRunner(Runner):
    def __init__(self, model: Whole, runners: Mapping[str, Runner], timed: Sequence[Call]) -> None:
        super().__init__(model.inputs)
        self._runners, self._timed = runners, timed
        self._calls: list[Call] | None = None
        graphs = {
            name: Graph(x.inputs, [spec.name for spec in x.outputs], partial(self._call, name))
            for name, x in model.graphs.items()
        }
        self._answer = model.running_on(graphs)

    def calls_for(self, inputs: Sequence[np.ndarray]) -> list[Call]:
        calls: list[Call] = []
        self._calls = calls
        self(inputs)
        self._calls = None
        return calls

    def time(self, inputs: Sequence[np.ndarray], iterations: int) -> list[float]:
        """The time in the graphs, without that of passing tensors to their processes."""
        seconds = np.zeros(iterations)
        for name, runner in self._runners.items():
            for arrays in (arrays for graph, arrays in self._timed if graph == name):
                seconds += runner.time(arrays, iterations)
            if isinstance(runner, ChildRunner):
                runner.wait_until_idle()
        return seconds.tolist()

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return [self._answer({spec.name: x for spec, x in zip(self.inputs, inputs, strict=True)})]

    def _call(self, name: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
        if self._calls is not None:
            self._calls.append((name, inputs))
        return self._runners[name](inputs)


def _layers(exports: Mapping[str, Export]) -> dict[str, Any]:
    """A row's fields that tell of its layers. Each graph counts by its multiply-adds."""
    plans = {graph: each.plan for graph, each in exports.items() if each.plan}
    work = {graph: sum((plan.work or {"": 1.0}).values()) for graph, plan in plans.items()}
    weights = {graph: each / sum(work.values()) for graph, each in work.items()}
    shares: Counter[str] = Counter()
    for graph, plan in plans.items():
        shares.update({name: weights[graph] * share for name, share in plan.shares.items()})
    integer = [weights[x] * share for x in plans if (share := plans[x].integer_share) is not None]
    return {
        "float_ops": {f"{g}/{op}": x for g in exports for op, x in exports[g].float_ops.items()},
        "formats": {f"{g}/{layer}": x for g in plans for layer, x in plans[g].formats.items()},
        "shares": dict(shares.most_common()),
        "integer_share": min(sum(integer), 1.0) if len(integer) == len(exports) else None,
    }
