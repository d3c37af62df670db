"""What workers do: collect statistics, calibrate and evaluate. Inputs are on the `Shelf`."""

import hashlib
import os
import pickle
import socket
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calib.calibration import Calibration
from calib.calibration.aside import Split
from calib.calibration.fitting import calibrate_recording
from calib.calibration.goal import Goal
from calib.calibrators import Calibrator, MinMax
from calib.comparison import host
from calib.comparison.bench import Bench
from calib.comparison.limits import Limits
from calib.comparison.own_metric import Metric
from calib.comparison.samples import Samples
from calib.comparison.tasks import Task
from calib.comparison.timing import ITERATIONS, REPETITIONS, WARMUP
from calib.cpus import describe_cpu, usable_cpus
from calib.data import Batch
from calib.data.spool import read_batch, write_batch
from calib.interface.base import Backend, Runner
from calib.refine import Refinement
from calib.refine.workspace import NOT_RESCALED, Measurements, Workspace
from calib.stats.collect import collect_batches, merged
from calib.sweeps.cores import Cores
from calib.sweeps.shelf import Shelf
from calib.sweeps.subjects import ShelvedData, ShelvedModel

ROUNDS = {"warmup": WARMUP, "iterations": ITERATIONS, "repetitions": REPETITIONS}


@dataclass(frozen=True)
class Options:
    """What all trials have in common."""

    exclude: tuple[str, ...]
    target: str | None
    metric: Metric | None
    timed: bool
    threads: int | None
    batch_size: int | None
    timeout: float | None
    use_labels: bool
    task: Task | None = None


@dataclass(frozen=True)
class Job:
    """Work on one model and some of its data. It must do no harm to run a job twice."""

    model: ShelvedModel
    data: ShelvedData

    @property
    def files(self) -> tuple[str, ...]:
        """The files that must be on the worker's shelf."""
        return (*self.model.files, *self.data.files)

    def run(self, shelf: Shelf, cores: Cores) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Collect(Job):
    """Collects each batch's statistics."""

    def run(self, shelf: Shelf, cores: Cores) -> list[bytes]:
        model = self.model.load(shelf)
        batches = collect_batches(model, self.data.open(shelf, model.inputs))
        return [pickle.dumps({NOT_RESCALED: statistics}) for statistics in batches]


@dataclass(frozen=True)
class CollectRescaled(Job):
    """Collects statistics over all the data, for the model as these passes rescale it."""

    passes: tuple[Refinement, ...]

    def run(self, shelf: Shelf, cores: Cores) -> list[bytes]:
        model = self.model.load(shelf)
        found: Measurements = {}
        recording = self.data.open(shelf, model.inputs)
        # As in `calibrate`, the factors come from the samples that are not held out.
        split = Split(recording, model.inputs)
        workspace = Workspace(model, recording, MinMax(), {}, (), found, split)
        for refinement in self.passes:
            refinement.refine(workspace)
        _ = workspace.statistics  # Asking for them is what measures them.
        return [pickle.dumps(found)]


@dataclass(frozen=True)
class Calibrate(Job):
    """Calibrates from collected statistics, and returns the calibration file's bytes."""

    measurements: tuple[str, ...]
    calibrator: Calibrator
    passes: tuple[Refinement, ...]
    exclude: tuple[str, ...]
    goal: Goal | None

    @property
    def files(self) -> tuple[str, ...]:
        return (*super().files, *self.measurements)

    def run(self, shelf: Shelf, cores: Cores) -> bytes:
        model = self.model.load(shelf)
        known: Measurements = {}
        for name in self.measurements:
            for key, part in pickle.loads(shelf.read(name)).items():
                known[key] = merged([known.get(key, {}), part])
        recording = self.data.open(shelf, model.inputs)
        calibration = calibrate_recording(
            model,
            recording,
            self.calibrator,
            self.passes,
            self.exclude,
            measurements=known,
            goal=self.goal,
        )
        with tempfile.TemporaryDirectory(prefix="calib-") as folder:
            calibration.save(path := Path(folder, "trial.calib"))
            return path.read_bytes()


@dataclass(frozen=True)
class Evaluate(Job):
    """Measures one trial."""

    calibration: str
    backend: Backend
    scheme: str | None
    options: Options

    @property
    def files(self) -> tuple[str, ...]:
        return (*super().files, self.calibration)

    def run(self, shelf: Shelf, cores: Cores) -> dict[str, Any]:
        model, options = self.model.load(shelf), self.options
        calibration = Calibration.load(shelf.folder / self.calibration)
        recording = self.data.open(shelf, model.inputs)
        samples = Samples(
            recording,
            model.inputs,
            model.outputs,
            options.batch_size,
            {},
            options.use_labels,
            model,
        )
        samples.warn_if_unlike(calibration.statistics)
        threads, shapes = options.threads or usable_cpus(), samples.free_shapes
        with ExitStack() as resources:
            bench = Bench(
                model,
                calibration,
                samples,
                shapes,
                threads,
                options.timeout,
                resources,
                options.task,
            )
            entry = bench.enter(self.backend, "int8", self.scheme, options.target, requested=True)
            reference = bench.evaluate([entry], options.metric, self._reference(shelf, bench))
            if options.timed and entry.runner:
                with cores.alone():
                    bench.time([entry], ROUNDS)
        ranges = repr(sorted(calibration.ranges.items()))
        return {
            **vars(Limits().gate(reference).judge(entry.row)),
            "scheme": entry.row.scheme or self.scheme or self.backend.schemes[0],
            **reference.facts,
            "threads": threads,
            "batch_size": samples.batch_size,
            "ranges_digest": hashlib.sha256(ranges.encode()).hexdigest(),
            **whereabouts([bench.reference_backend, self.backend]),
        }

    def _reference(self, shelf: Shelf, bench: Bench) -> Runner:
        """A runner that replays the float outputs, which are computed once on each machine."""
        name = f"{self.model.digest}-{self.data.digest}.outputs"
        if not shelf.has(name):
            with bench.open_reference() as run, shelf.writing(name) as to, to.open("wb") as file:
                for batch in bench.samples:
                    write_batch(file, Batch(run(batch.inputs), None, batch.samples))
        return bench.resources.enter_context(_Replay(shelf.folder / name, bench))


class _Replay(Runner):
    def __init__(self, path: Path, bench: Bench) -> None:
        super().__init__(bench.model.inputs)
        self._file = path.open("rb")

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return read_batch(self._file).inputs

    def close(self) -> None:
        self._file.close()


def whereabouts(backends: Sequence[Backend] = ()) -> dict[str, Any]:
    """The machine and the software that this process runs on."""
    versions = host.versions(backends, torch=False)
    process = {"host": socket.gethostname(), "worker": os.getpid()}
    return process | {"cpu": describe_cpu(), "versions": versions}
