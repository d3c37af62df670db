"""Every quantizer on one model: each quantizes once, and each build is both scored and timed."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import calib
from benchmarks import calibration_cost, fresh, score
from benchmarks.datasets import single_samples
from benchmarks.peers import Feed, peers, with_exact_sums
from benchmarks.reference import REFERENCES
from benchmarks.rivals import OpenVino
from benchmarks.scorecard import (
    BEST,
    CALIBRATE,
    FLOATS,
    MEMORY,
    RUNTIMES,
    TENSORRT,
    Row,
    Scorecard,
    table_line,
)
from calib.backends.process import ChildRunner
from calib.comparison.timing import time_side_by_side
from calib.interface.base import Backend, Program
from calib.signature import ShapeRange, TensorSpec

Run = Callable[[list[np.ndarray]], list[np.ndarray]]

_EXACT, _SPEED = "exact-sums", "speed"
_PEERS = sorted({*peers(transformer=False), *peers(transformer=True)})
PARTS = (*RUNTIMES, TENSORRT, BEST, *_PEERS, _EXACT, _SPEED, MEMORY)


def _calibrate(model: Path, feeds: list[Feed], output: Path, **options: str) -> None:
    """As far as the peers go: to a saved ONNX model."""
    loaded = calib.load_model(model)
    calibration = calib.calibrate(loaded, feeds, **options)
    calibration.save(output.with_suffix(".calib"))
    calib.quantize(loaded, calibration).save(output)


class Contest:
    """Files go into `scratch`, and child processes live as long as `resources`."""

    def __init__(
        self, name: str, options: argparse.Namespace, scratch: Path, resources: ExitStack
    ) -> None:
        self.reference, self.options = REFERENCES[name], options
        self.scratch, self.resources = scratch, resources
        self.card, self.timed = Scorecard(), dict[str, ChildRunner]()
        self.path = self.reference.onnx(options.cache)
        self.shapes = {key: x.shape for key, x in self.reference.timed_inputs.items()}

        load = partial(self.reference.loader, options.data)
        batches = load("calibration", options.calibration_samples)
        self.feeds = [dict(zip(self.shapes, batch, strict=True)) for batch in batches]
        evaluation = load("evaluation", options.evaluation_samples)
        self.labels = None
        if self.reference.classifies:
            evaluation, labels = zip(*evaluation.labelled(), strict=True)
            self.labels = np.concatenate(labels)
        self.samples = list(single_samples(evaluation, list(self.shapes.values())))

    def run(self) -> Scorecard:
        self._floats()
        self._peers()
        self._calib()
        if _SPEED not in self.options.skip:
            self._time()
        self._step(MEMORY, self._memory)
        return self.card

    def _floats(self) -> None:
        name = FLOATS["onnxruntime"]
        self.timed[name] = self._open_file(calib.backend("onnxruntime"), self.path, "fp32")
        self.wanted = self._outputs(self.timed[name])
        self.card.rows[name] = row = Row(note="")
        if self.labels is not None:
            row.top1 = float(np.mean(score.answers(self.wanted) == self.labels))
        self._step(FLOATS["openvino"], self._openvino_float, needs=("openvino", _SPEED))

    def _openvino_float(self, name: str, row: Row) -> None:
        self.timed[name] = self._open_file(OpenVino(), self.path, "fp32")

    def _peers(self) -> None:
        for name in peers(self.reference.transformer):
            self._step(name, self._peer)
            self._step(f"{name}, exact sums", partial(self._exact, name), needs=(name, _EXACT))

    def _peer(self, name: str, row: Row) -> None:
        quantize, path = peers(self.reference.transformer)[name], self._file(name)
        row.seconds = fresh.seconds(partial(quantize, self.path, self.feeds, path))
        runtime = OpenVino() if name == "nncf" else calib.backend("onnxruntime")
        self.timed[name] = self._open_file(runtime, path, "int8")
        self._score(self.timed[name], row)

    def _exact(self, peer: str, name: str, row: Row) -> None:
        self._score(with_exact_sums(self._file(peer), self.options.threads), row)

    def _calib(self) -> None:
        self._step(CALIBRATE, self._default_calibration)
        for name in (*RUNTIMES, TENSORRT):
            self._step(name, self._backend, needs=(name, CALIBRATE))
        self._step(BEST, self._best)

    def _default_calibration(self, name: str, row: Row) -> None:
        seconds = fresh.seconds(partial(_calibrate, self.path, self.feeds, self._file(name)))
        self.model = calib.load_model(self.path)
        self.calibration = calib.Calibration.load(self._file(name).with_suffix(".calib"))
        self.card.own_sqnr_db = self.calibration.sqnr_db
        self.card.searched = bool(self.calibration.findings.noise)
        row.seconds, row.note = seconds, f"sqnr_db is {self.calibration.sqnr_db:.1f}"

    def _backend(self, name: str, row: Row) -> None:
        backend = calib.backend(name)
        quantized = calib.quantize(self.model, self.calibration, backend, shapes=self.shapes)
        row.share, row.note = quantized.integer_share, quantized.plan.summary()
        if name == TENSORRT:
            row.note = f"simulated; {row.note}"
            with self._open(backend.stand_in(), quantized._program) as simulation:
                self._score(simulation, row)
        else:
            self.timed[name] = self._open(backend, quantized._program)
            self._score(self.timed[name], row)

    def _best(self, name: str, row: Row) -> None:
        path = self._file(name)
        row.seconds = fresh.seconds(partial(_calibrate, self.path, self.feeds, path, refine="best"))
        with self._open_file(calib.backend("onnxruntime"), path, "int8") as runner:
            self._score(runner, row)

    def _time(self) -> None:
        inputs, options = list(self.reference.timed_inputs.values()), self.options
        timings = time_side_by_side(
            self.timed, inputs, warmup=1, iterations=options.iterations, repetitions=options.rounds
        )
        for name, timing in timings.items():
            with self._attempt(name) as row:
                row.fps = 1000 / timing.median_ms

    def _memory(self, name: str, row: Row) -> None:
        options = self.options
        once, tenfold = calibration_cost.peaks(
            self.reference.name, options.cache, options.data, options.calibration_samples
        )
        self.card.memory_growth = tenfold / once - 1
        row.note = f"{once:.2f} GB, and {tenfold:.2f} GB on ten times the data"

    def _step(
        self, name: str, measure: Callable[[str, Row], None], needs: tuple[str, ...] = ()
    ) -> None:
        """Fill one row, unless it or what it needs was left out or has failed."""
        self.card.rows[name] = Row()
        failed = (key for key, row in self.card.rows.items() if row.failed)
        if {name, *needs}.isdisjoint([*self.options.skip, *failed]):
            with self._attempt(name) as row:
                row.note = ""
                measure(name, row)

    @contextmanager
    def _attempt(self, name: str) -> Iterator[Row]:
        """A failure costs only this row's missing figures. The row is shown at once."""
        row = self.card.rows[name]
        try:
            yield row
        except Exception as error:  # Each peer has its own errors.
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            row.failed, row.note = True, f"failed: {cause[:200]}"
        print(table_line([self.reference.name, name, *row.cells()]), file=sys.stderr, flush=True)

    def _score(self, run: Run, row: Row) -> None:
        got = self._outputs(run)
        row.sqnr_db = score.worst_sqnr_db(got, self.wanted)
        if self.labels is not None:
            answers = score.answers(got)
            row.top1 = float(np.mean(answers == self.labels))
            row.agreement = float(np.mean(answers == score.answers(self.wanted)))

    def _outputs(self, run: Run) -> list[score.Outputs]:
        found: list[score.Outputs] = []
        for sample in self.samples:
            mask = dict(zip(self.shapes, sample, strict=True)).get("attention_mask")
            outputs = zip(self.reference.outputs, run(sample), strict=True)
            found.append({name: score.comparable(name, x, mask) for name, x in outputs})
        return found

    def _file(self, name: str) -> Path:
        return self.scratch / f"{name}.onnx"

    def _open_file(self, backend: Backend, path: Path, precision: str) -> ChildRunner:
        specs = tuple(TensorSpec(key, x.dtype, None) for key, x in self.feeds[0].items())
        shapes = {key: ShapeRange(shape, shape, shape) for key, shape in self.shapes.items()}
        float_type = "f32" if isinstance(backend, OpenVino) else None
        return self._open(backend, Program(path, precision, specs, shapes, float_type))

    def _open(self, backend: Backend, program: Program) -> ChildRunner:
        return self.resources.enter_context(ChildRunner(backend, program, self.options.threads))
