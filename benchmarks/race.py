"""One model on TVM and on its peers, in alternating rounds, each in a process of its own."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import calib
from benchmarks import compiling, kept, targets
from benchmarks.datasets import single_samples
from benchmarks.peers import Feed, peers, with_exact_sums
from benchmarks.reference import Reference
from benchmarks.rivals import OpenVino, Profiled, openvino_floats
from benchmarks.score import without_padding
from benchmarks.targets import FLOAT, HEADLINE, ONNXRUNTIME, OPENVINO, OURS, SAME_SCALES, Figures
from calib.backends.export import Export, export
from calib.backends.process import ChildRunner, call_in_child
from calib.comparison.timing import time_side_by_side
from calib.interface.base import Backend, Program, Runner
from calib.metrics import Sqnr

_FEWER_SAMPLES = {"whisper-encoder": 8}  # Each has 1,500 tokens.
_PEER_SAMPLES = 4  # Their speed does not depend on how good their scales are.
_SCORED_SAMPLES, _SCORED_NUMBERS = 64, 1024  # With fewer, a handful of samples decide the SQNR.
_AMPLE_NUMBERS = 2**19  # Outputs for each token or pixel need no more samples than hold these.
_HOPELESS = 1.5  # A peer that takes this many times as long as another sits out the rounds.
_TURN_SECONDS, _LEAST_ROUNDS = 0.1, 3

Entry = tuple[Backend, Program]


class Race:
    """It prepares the model once for all settings. Files go into `scratch`."""

    def __init__(
        self, reference: Reference, options: argparse.Namespace, scratch: Path, figures: Figures
    ) -> None:
        self.reference, self.options = reference, options
        self.scratch, self.figures = scratch, figures
        self.source = reference.onnx(options.cache)
        samples = min(options.samples, _FEWER_SAMPLES.get(reference.name, options.samples))
        self.calibration = kept.calibration(self.source, self._feeds(samples))
        self.model = calib.load_model(self.source)
        feeds = self._feeds(_PEER_SAMPLES)
        self.peer_files = {
            peer: kept.peer_model(self.source, feeds, peer, reference.transformer)
            for peer in peers(reference.transformer)
            if peer != "ort-percentile"  # The same graph as with min-max.
        }
        self._exports: dict[int, Export] = {}  # TVM's, by batch size.

    def run(self, setting: str) -> None:
        """Measure one setting, into the figures."""
        batch, self.threads, _ = targets.SETTINGS[setting]
        self.setting = setting
        self.inputs = [x.repeat(batch, axis=0) for x in self.reference.timed_inputs.values()]
        os.environ["CALIB_CACHE_DIR"] = str(self.scratch)
        tvm = calib.backend("tvm")
        if batch not in self._exports:
            self._exports[batch] = self._export(tvm)
        ours = self._exports[batch]
        entries = {OURS: (tvm, ours.program), **self._peers(ours.program)}
        if setting == HEADLINE:
            self.figures.integer_share = ours.integer_share
            self._time_starts(tvm, ours.program)
            entries |= self._others(ours.program)
        with ExitStack() as stack:
            runners = self._open(entries, stack)
            if FLOAT in runners:
                with self._survived("SQNR"):
                    self.figures.sqnr_db = self._sqnr_db(runners, ours.program)
            milliseconds = self._milliseconds(runners)
        self.figures.fps[setting] = {row: 1000 * batch / x for row, x in milliseconds.items()}
        if setting == HEADLINE and OURS in milliseconds:
            self._profile(ours.program, milliseconds[OURS])

    def _feeds(self, samples: int) -> list[Feed]:
        batches = self.reference.loader(self.options.data, "calibration", samples)
        return [dict(zip(self.reference.timed_inputs, batch, strict=True)) for batch in batches]

    def _export(self, backend: Backend, precision: str = "int8") -> Export:
        folder, names = Path(tempfile.mkdtemp(dir=self.scratch)), self.reference.timed_inputs
        shapes = {name: x.shape for name, x in zip(names, self.inputs, strict=True)}
        settings: dict[str, Any] = {"precision": precision, "shapes": shapes}
        return export(backend, self.model, self.calibration, folder, **settings)

    def _peers(self, ours: Program) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for peer, path in self.peer_files.items():
            program = replace(ours, graph=path, probe=None, target=None)
            if peer != "nncf":
                name = f"{ONNXRUNTIME}, {peer.removeprefix('ort-')}"
                entries[name] = calib.backend("onnxruntime"), program
                continue
            for floats in openvino_floats():
                name = f"{OPENVINO}, {floats or 'default floats'}"
                entries[name] = OpenVino(), replace(program, target=floats)
        return entries

    def _others(self, ours: Program) -> dict[str, Entry]:
        """The contestants that only the headline setting has."""
        entries, wanted = {}, {}
        if self.reference.name in targets.RESNETS and "CALIB_RELAY_PYTHON" in os.environ:
            wanted[targets.RELAY] = calib.backend("relay"), "int8"
        if not self.options.int8_only:
            floats = replace(ours, graph=self.source, probe=None, target=None, precision="fp32")
            entries[FLOAT] = calib.backend("onnxruntime"), floats
            wanted[targets.OUR_FLOAT] = calib.backend("tvm"), "fp32"
            if self.reference.transformer:
                wanted[targets.ATTENTION] = calib.backend("tvm", int8_attention=True), "int8"
        for row, (backend, precision) in wanted.items():
            with self._survived(row):
                entries[row] = backend, self._export(backend, precision).program
        return entries

    def _time_starts(self, tvm: Backend, program: Program) -> None:
        def seconds() -> float:
            start = time.perf_counter()
            with ChildRunner(tvm, program, self.threads):
                return time.perf_counter() - start

        self.figures.compile_seconds, self.figures.cached_seconds = seconds(), seconds()
        if self.options.earlier and self.reference.name == targets.COMPILED_BEFORE:
            with self._survived("the earlier checkout"):
                earlier = compiling.seconds_in(self.options.earlier, program, self.threads)
                self.figures.earlier_compile_seconds = earlier

    def _open(self, entries: Mapping[str, Entry], stack: ExitStack) -> dict[str, ChildRunner]:
        runners, start = {}, partial(ChildRunner, threads=self.threads)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for row, child in [(row, pool.submit(start, *each)) for row, each in entries.items()]:
                with self._survived(row):
                    runners[row] = stack.enter_context(child.result())
        return runners

    def _milliseconds(self, runners: Mapping[str, ChildRunner]) -> dict[str, float]:
        """Each one's median. A trial decides who takes part, and for how many runs."""
        trial = {}
        for row, runner in runners.items():
            with self._survived(row):
                runs = runner.time(self.inputs, 2)
                if more := int(_TURN_SECONDS / min(runs)):
                    runs += runner.time(self.inputs, more)
                trial[row] = min(runs)
                runner.wait_until_idle()
        # Relay is held to ONNX Runtime alone, so there its best stays in.
        needed = (ONNXRUNTIME,) if targets.RELAY in trial else (ONNXRUNTIME, OPENVINO)
        best = min((x for row, x in trial.items() if row.startswith(needed)), default=np.inf)
        slow = {row for row, x in trial.items() if _is_peer(row) and x > _HOPELESS * best}
        racing = {row: runners[row] for row in trial if row not in slow}

        iterations = max(round(_TURN_SECONDS / min(trial.values())), 1)
        warmup = int(iterations > 1)  # A long run hides its cold start.
        one_round = (warmup + iterations) * sum(trial[row] for row in racing)
        rounds = max(round(self.options.seconds * len(racing) / one_round), _LEAST_ROUNDS)
        timings = time_side_by_side(
            racing, self.inputs, warmup=warmup, iterations=iterations, repetitions=rounds
        )
        milliseconds = {row: 1000 * trial[row] for row in slow}
        for row, timing in timings.items():
            with self._survived(row):
                milliseconds[row] = timing.median_ms
        return milliseconds

    def _sqnr_db(self, runners: Mapping[str, Runner], ours: Program) -> dict[str, float]:
        """Of TVM, and ONNX Runtime on the same graph, for samples padded to the timed shapes."""
        scored: dict[str, Callable[..., Any]] = {
            **{row: runners[row] for row in (OURS, targets.ATTENTION) if row in runners},
            SAME_SCALES: with_exact_sums(ours.graph, self.threads),
        }
        scores = {row: Sqnr() for row in scored}
        batches = self.reference.loader(self.options.data, "evaluation")
        samples = single_samples(batches, [x.shape for x in self.inputs])
        for count, inputs in enumerate(samples, start=1):
            wanted = runners[FLOAT](inputs)[0]
            mask = dict(zip(self.reference.timed_inputs, inputs, strict=True)).get("attention_mask")
            real = without_padding(wanted, mask)
            for row, score in scores.items():
                score.update(without_padding(scored[row](inputs)[0], mask), real)
            enough = _SCORED_NUMBERS if count >= _SCORED_SAMPLES else _AMPLE_NUMBERS
            if count * wanted.size >= enough:
                break
        return {row: score.value for row, score in scores.items()}

    def _profile(self, program: Program, milliseconds: float) -> None:
        np.savez(inputs := self.scratch / "inputs.npz", *self.inputs)
        runs = int(np.clip(500 / milliseconds, _LEAST_ROUNDS, 50))
        arguments = {"threads": self.threads, "inputs": str(inputs), "runs": runs}
        roofline_ms, table = call_in_child(Profiled(), "profile", program, **arguments)
        self.figures.roofline_share = roofline_ms / milliseconds
        title, *kernels, between, total = table.splitlines()
        print("\n".join([title, *kernels[: self.options.kernels], between, total]))

    @contextmanager
    def _survived(self, row: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.figures.failures.append(f"{self.setting}, {row}: {error!r}")
            if _is_peer(row):
                self.figures.peer_failed.add(self.setting)


def _is_peer(row: str) -> bool:
    return row.startswith((ONNXRUNTIME, OPENVINO))
