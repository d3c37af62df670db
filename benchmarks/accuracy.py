"""Accuracy, cost and speed of calib's presets beside ONNX Runtime's quantizer and NNCF.

Each quantizer runs in a fresh process, from the model's path and decoded batches to a saved model.
Its seconds include importing it. The peers' models stay in the cache folder.
"""

import argparse
import contextlib
import io
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import calib
from benchmarks.peers import Feed, Quantizer, integer_share, multiply_adds, peer_path, peers
from benchmarks.reference import REFERENCES, argument_parser
from benchmarks.scorecard import HEADER, Row, targets
from calib.backends.process import ChildRunner
from calib.comparison.timing import time_side_by_side
from calib.cpus import describe_cpu
from calib.interface.base import Program
from calib.signature import TensorSpec

PRESETS = ("fast", "best")
_MEMORY_SHARE = 0.8  # A quantizer that wants more of the machine's memory fails, and only it.


def _calib(model: Path, feeds: list[Feed], output: Path, refine: str) -> None:
    loaded = calib.load_model(model)
    calibration = calib.calibrate(loaded, feeds, refine=refine)
    calibration.save(output.with_suffix(".calib"))
    quantized = calib.quantize(loaded, calibration)
    quantized.save(output)
    output.with_suffix(".share").write_text(str(quantized.integer_share))


def _cost_here(job: Callable[[], None]) -> tuple[float, float]:
    memory = int(_MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        job()
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def cost(job: Callable[[], None]) -> tuple[float, float]:
    """The job's seconds, and its process's peak memory in GB."""
    # A spawned process would start with this one's peak.
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        return process.submit(_cost_here, job).result()


def _padded(batches: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
    """Sentences masked out to one length, since TVM builds once for each shape."""
    if batches[0][0].ndim != 2:
        return batches
    longest = max(batch[0].shape[1] for batch in batches)
    return [[np.pad(x, [(0, 0), (0, longest - x.shape[1])]) for x in batch] for batch in batches]


class Contest:
    """Every quantizer on one model."""

    def __init__(self, name: str, options: argparse.Namespace, scratch: Path) -> None:
        self.reference, self.options, self.scratch = REFERENCES[name], options, scratch
        self.model = self.reference.onnx(options.cache)
        self.peers = peers(self.reference.transformer)
        self.rows = {"fp32": Row()}
        self.files = {"fp32": self.model}

        load = partial(self.reference.loader, options.data)
        names = list(self.reference.timed_inputs)
        self.feeds = [
            dict(zip(names, batch, strict=True))
            for batch in islice(load("calibration"), options.limit)
        ]
        batches, labels = zip(*islice(load("evaluation").labelled(), options.limit), strict=True)
        self.batches, self.labels = list(batches), np.concatenate(labels)

    def run(self) -> None:
        self._quantize_peers()
        self._quantize_presets()
        with contextlib.ExitStack() as stack:
            runners = {"fp32": stack.enter_context(self._open("fp32"))}
            self.float_logits = self._logits(runners["fp32"], self.batches)
            self.rows["fp32"].score(self.float_logits, self.float_logits, self.labels)
            for name in list(self.files)[1:]:
                with self._row(name, "scoring") as row:
                    runners[name] = stack.enter_context(self._open(name))
                    logits = self._logits(runners[name], self.batches)
                    row.score(logits, self.float_logits, self.labels)
            inputs = list(self.reference.timed_inputs.values())
            timings = time_side_by_side(
                runners, inputs, warmup=2, iterations=5, repetitions=self.options.rounds
            )
        for name, timing in timings.items():
            self.rows[name].fps = np.nan if timing.error else 1000 / timing.median_ms
        self._score_tvm()

    def _quantize_peers(self) -> None:
        work = multiply_adds(self.model, self.reference.timed_inputs)
        # A trial's models must not pass for those of a full run.
        folder = self.scratch if self.options.limit else self.options.cache
        for name, quantizer in self.peers.items():
            with self._row(name, "quantizing") as row:
                self._quantize(name, quantizer, peer_path(folder, self.reference.name, name))
                row.share = integer_share(self.files[name], work)

    def _quantize_presets(self) -> None:
        for name in PRESETS:
            with self._row(name, "quantizing") as row:
                path = self.scratch / f"{name}.onnx"
                self._quantize(name, partial(_calib, refine=name), path)
                row.share = float(path.with_suffix(".share").read_text())
        self.loaded = calib.load_model(self.model)
        for preset in PRESETS:
            name, path = f"{preset}, symmetric", self.scratch / f"{preset}-symmetric.onnx"
            with self._row(name, "quantizing") as row:
                quantized = calib.quantize(
                    self.loaded, self._calibration(preset), scheme="symmetric"
                )
                quantized.save(path)
                row.share, self.files[name] = quantized.integer_share, path

    def _score_tvm(self) -> None:
        with self._row("best, TVM", "scoring") as row:
            batches = _padded(self.batches)
            shapes = {name: x.shape for name, x in zip(self.feeds[0], batches[0], strict=True)}
            quantized = calib.quantize(self.loaded, self._calibration("best"), "tvm", shapes=shapes)
            with quantized.open(self.options.threads) as runner:
                row.score(self._logits(runner, batches), self.float_logits, self.labels)
            row.share = quantized.integer_share

    def _quantize(self, name: str, quantizer: Quantizer, path: Path) -> None:
        row = self.rows[name]
        row.seconds, row.gigabytes = cost(partial(quantizer, self.model, self.feeds, path))
        self.files[name] = path

    def _calibration(self, preset: str) -> calib.Calibration:
        return calib.Calibration.load(self.scratch / f"{preset}.calib")

    def _open(self, name: str) -> ChildRunner:
        specs = tuple(TensorSpec(key, x.dtype, None) for key, x in self.feeds[0].items())
        program = Program(self.files[name], "fp32" if name == "fp32" else "int8", specs, {})
        return ChildRunner(calib.backend("onnxruntime"), program, self.options.threads)

    @staticmethod
    def _logits(runner: Callable, batches: list[list[np.ndarray]]) -> np.ndarray:
        return np.concatenate([runner(batch)[0] for batch in batches])

    @contextlib.contextmanager
    def _row(self, name: str, step: str) -> Iterator[Row]:
        """One step for a row. A failure costs only that row."""
        row = self.rows.setdefault(name, Row())
        try:
            yield row
        except Exception as error:  # Each peer has its own errors.
            row.failure = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        print(f"after {step} {self.reference.name}, {name}: {row}", file=sys.stderr, flush=True)


def main() -> int:
    parser = argument_parser(__doc__, list(REFERENCES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--limit", type=int, help="batches of each split to use, for a trial")
    options = parser.parse_args()
    print(f"{describe_cpu()}; fps on ONNX Runtime, {options.threads} threads, batch 1")
    all_met = True
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            contest = Contest(name, options, Path(scratch))
            contest.run()
        print(f"\n{HEADER}")
        for quantizer, row in contest.rows.items():
            print(f"| {name} | {quantizer} | {row} |")
        print()
        for target, met in targets(contest.rows, list(contest.peers)):
            print(f"{name}, {target}: {'met' if met else 'MISSED'}", flush=True)
            all_met &= bool(met)
        del contest  # Its decoded images.
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
