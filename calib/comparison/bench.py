"""Taking the rows of a comparison through their steps: export, build, score and time."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib import progress
from calib.backends.export import Export, export
from calib.backends.process import ChildRunner
from calib.calibration import Calibration
from calib.calibration.native import NativeModel
from calib.comparison import eager
from calib.comparison.entry import Entry
from calib.comparison.own_metric import Metric
from calib.comparison.records import Row
from calib.comparison.reference import Reference, Watch
from calib.comparison.samples import Samples
from calib.comparison.tasks import Task
from calib.comparison.timing import time_side_by_side
from calib.data.spool import Spool
from calib.errors import BackendError, BackendUnavailableError, CalibWarning
from calib.graph import Model
from calib.graph.storage import write_onnx
from calib.interface.base import Backend, Program, Runner
from calib.interface.lookup import backend as make_backend


@dataclass
class Bench:
    """What all rows share. Files and child processes live as long as `resources`."""

    model: Model | NativeModel
    calibration: Calibration
    samples: Samples
    shapes: Mapping[str, Any]
    threads: int
    timeout: float | None
    resources: ExitStack
    task: Task | None = None
    watcher: Callable[[str], Watch] | None = None  # For each quantized row, by its name.

    def __post_init__(self) -> None:
        name, self.reference_name = "onnxruntime", "ONNX Runtime"
        if isinstance(self.model, NativeModel):
            name = self.reference_name = self.model.backend
        self.reference_backend = make_backend(name)

    def eager_entries(self) -> list[Entry]:
        if self.model.module is None:
            return []
        runner = eager.EagerRunner(self.model.module, self.model.inputs, self.threads)
        return [Entry(Row(eager.LABEL, "fp32", size_bytes=runner.size_bytes), runner=runner)]

    def enter(
        self,
        backend: Backend,
        precision: str,
        scheme: str | None,
        target: str | None,
        requested: bool,
    ) -> Entry:
        """Export one row's model. All rows do so first, so that a bad option stops things early."""
        entry = Entry(Row(backend.label, precision, requested=requested), backend)
        with entry.attempt():
            if isinstance(self.model, NativeModel):
                self.model.require(backend.name)
            try:
                backend.require()
            except BackendUnavailableError as error:
                # The reference runtime computes FP16 in FP32, which would tell nothing.
                if not backend.can_be_simulated or precision == "fp16":
                    raise
                entry.simulate_on(backend.stand_in() or self.reference_backend, because=str(error))
            if precision not in backend.precisions:
                raise BackendUnavailableError(f"{backend.name} has no {precision} mode")
            entry.add_export(self._export(backend, precision, scheme, target))
        return entry

    def open_reference(self) -> Runner:
        """The user's own model, so that a fault in calib's preparation of it shows in the rows."""
        name = "the FP32 reference"
        if isinstance(self.model, Model):
            if module := self._open_module(self.model):
                self.reference_name = "torch"
                return module
            program = Program(self._folder() / "original.onnx", "fp32", self.model.inputs, {})
            write_onnx(self.model.original(), program.graph)
            try:
                return self._open(self.reference_backend, program, name)
            except BackendError:  # Such as one in bfloat16, which runs only once it is normalised.
                self.reference_name = "the normalised model on ONNX Runtime"
        exported = self._export(self.reference_backend, "fp32")
        return self._open(self.reference_backend, exported.program, name)

    def evaluate(
        self, entries: Sequence[Entry], metric: Metric | None, runner: Runner | None = None
    ) -> Reference:
        """Build and score every row, against `runner` if given. Rows stay open for timing."""
        spool = self.resources.enter_context(closing(Spool(bounded=True)))
        names = [spec.name for spec in self.model.outputs]
        card, can_rerun = getattr(self.model, "card", None), runner is None
        try:
            runner = runner or self.open_reference()
            reference = Reference(
                runner, self.samples, spool, names, metric, self.task, card, can_rerun
            )
        except BackendError as error:
            message = f"the FP32 reference failed on {self.reference_name}: {error}"
            raise BackendError(message) from error
        # These tasks use the labels even where they give no accuracy.
        reads_texts = reference.task_name in ("language", "transcription")
        if self.samples.labelled and reference.scores.accuracy is None and not reads_texts:
            why = "they evidently fit no task, so give a task or a metric"
            if reference.task_name:
                why = (
                    f"the task {reference.task_name} takes none of this kind, so they need a metric"
                )
            warnings.warn(f"the labels are unused: {why}", CalibWarning, stacklevel=3)

        twin = next((each for each in entries if self._is_reference(each, runner)), None)
        if twin is not None:
            twin.runner = runner
            twin.add_scores(reference.scores, reference.scores)
        elif not reference.reruns:
            runner.close()
        for entry in entries:
            if entry is not twin:
                self._score(entry, reference)
        return reference

    def time(self, entries: Sequence[Entry], rounds: Mapping[str, int]) -> None:
        runners = {entry.name: entry.runner for entry in entries if entry.runner}
        timings = time_side_by_side(runners, self.samples.timed_inputs, **rounds)
        for entry in entries:
            if entry.name in timings:
                baseline = timings.get(f"{entry.row.backend} fp32")
                with entry.attempt():
                    entry.add_timing(timings[entry.name], self.samples, baseline)

    def _score(self, entry: Entry, reference: Reference) -> None:
        with entry.attempt():
            if entry.backend and entry.program:
                entry.runner = self._open(entry.backend, entry.program, entry.name)
            if entry.runner:
                is_quantized = entry.row.precision == "int8"
                watch = self.watcher(entry.name) if self.watcher and is_quantized else None
                entry.add_scores(reference.score(entry.runner, entry.name, watch), reference.scores)
                if entry.row.status == "simulated":  # Its speed would be the stand-in's.
                    entry.runner.close()
                    entry.runner = None

    def _open_module(self, model: Model) -> Runner | None:
        """The user's torch module, if there is one and it gives the outputs that its export has."""
        if model.module is None:
            return None
        runner = eager.EagerRunner(model.module, model.inputs, self.threads)
        try:
            return runner if len(runner(self.samples.timed_inputs)) == len(model.outputs) else None
        except BackendError:
            return None

    def _is_reference(self, entry: Entry, runner: Runner) -> bool:
        """Whether the reference's runner can serve as this row, which then need not run twice."""
        if isinstance(runner, eager.EagerRunner):
            return entry.backend is None
        if isinstance(self.model, Model) and _has_half_weights(self.model):
            return False  # The row computes in float32, and the reference does not.
        return (
            entry.row.status == "measured"
            and entry.row.precision == "fp32"
            and type(entry.backend) is type(self.reference_backend)
            and entry.backend.options == self.reference_backend.options
        )

    def _export(
        self, backend: Backend, precision: str, scheme: str | None = None, target: str | None = None
    ) -> Export:
        with progress.task(f"Exporting {backend.label} {precision}"):
            return export(
                backend,
                self.model,
                self.calibration,
                self._folder(),
                precision=precision,
                scheme=scheme,
                target=target,
                shapes=self.shapes,
            )

    def _folder(self) -> Path:
        return Path(self.resources.enter_context(tempfile.TemporaryDirectory(prefix="calib-")))

    def _open(self, backend: Backend, program: Program, name: str) -> Runner:
        with progress.task(f"Building {name}"):
            runner = ChildRunner(backend, program, self.threads, timeout=self.timeout)
        return self.resources.enter_context(runner)


def _has_half_weights(model: Model) -> bool:
    weights = model.source.graph.initializers.values()
    return any(value.dtype == ir.DataType.FLOAT16 for value in weights)
