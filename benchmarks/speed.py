"""TVM beside ONNX Runtime and OpenVINO, in alternating rounds, each in a process of its own.

The peers run their own quantizers' models. calib's are in w8a8, since this measures the kernels.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import calib
from benchmarks.peers import multiply_adds, peers
from benchmarks.reference import CLASSIFIERS, REFERENCES, argument_parser
from benchmarks.rivals import PEAK_OPERATIONS, OpenVino, Peak
from calib.backends.export import Export, export
from calib.backends.process import ChildRunner
from calib.comparison.timing import time_side_by_side
from calib.cpus import describe_cpu
from calib.interface.base import Backend, Runner
from calib.metrics import Sqnr

_CALIBRATION_BATCHES = 2  # Speed does not depend on how good the scales are.
_SCORED_SAMPLES, _SCORED_NUMBERS = 64, 1024  # With fewer, a handful of samples decide the SQNR.
_OURS, _OUR_FLOAT, _FLOAT, _PEAK = "TVM INT8", "TVM FP32", "ONNX Runtime FP32", "peak"
_ATTENTION, _SAME_SCALES = "TVM INT8, attention too", "ONNX Runtime INT8, calib's scales"

Shapes = Mapping[str, tuple[int, ...]]


def contestants(
    name: str, options: argparse.Namespace, shapes: Shapes, scratch: Path
) -> Iterator[tuple[str, Backend, Export]]:
    reference = REFERENCES[name]
    source = reference.onnx(options.cache)
    batches = islice(reference.loader(options.data, "calibration"), _CALIBRATION_BATCHES)
    feeds = [dict(zip(shapes, batch, strict=True)) for batch in batches]
    model = calib.load_model(source)
    calibration = calib.calibrate(model, feeds, formats="w8a8")
    tvm, onnxruntime = calib.backend("tvm"), calib.backend("onnxruntime")

    def ours(backend: Backend, precision: str = "int8") -> tuple[Backend, Export]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        made = export(backend, model, calibration, folder, precision=precision, shapes=shapes)
        return backend, made

    def theirs(path: Path, **changes: Any) -> Export:
        return Export(replace(quantized.program, graph=path, probe=None, **changes))

    _, quantized = ours(tvm)
    yield _OURS, tvm, quantized
    if not options.int8_only:
        if reference.transformer:
            yield _ATTENTION, *ours(calib.backend("tvm", int8_attention=True))
        yield _SAME_SCALES, *ours(onnxruntime)
        yield _OUR_FLOAT, *ours(tvm, "fp32")
        yield _FLOAT, onnxruntime, theirs(source, precision="fp32")
    yield _PEAK, Peak(), theirs(quantized.program.graph)

    for peer, quantizer in peers(reference.transformer).items():
        if peer == "ort-percentile":  # The same graph as with min-max.
            continue
        quantizer(source, feeds, path := scratch / f"{peer}.onnx")
        if peer == "nncf":
            yield "OpenVINO INT8, default floats", OpenVino(), theirs(path)
            yield "OpenVINO INT8, float32", OpenVino(), theirs(path, target="f32")
        else:
            yield f"ONNX Runtime INT8, {peer.removeprefix('ort-')}", onnxruntime, theirs(path)


def sqnr_db(
    runners: Mapping[str, Runner], loader: calib.DataLoader, shapes: Shapes
) -> dict[str, float]:
    """Of the rows that share calib's scales, on real samples padded to the timed shapes."""
    scores = {row: Sqnr() for row in (_OURS, _ATTENTION, _SAME_SCALES) if row in runners}
    size = next(iter(shapes.values()))[0]
    starts = ((batch, start) for batch in loader for start in range(0, len(batch[0]), size))
    for count, (batch, start) in enumerate(starts, start=1):
        parts = zip((x[start : start + size] for x in batch), shapes.values(), strict=True)
        inputs = [np.pad(x, [(0, n) for n in np.subtract(shape, x.shape)]) for x, shape in parts]
        [wanted] = runners[_FLOAT](inputs)
        for row, score in scores.items():
            score.update(runners[row](inputs)[0], wanted)
        if count * size >= _SCORED_SAMPLES and count * wanted.size >= _SCORED_NUMBERS:
            break
    return {row: score.value for row, score in scores.items()}


def race(name: str, options: argparse.Namespace, scratch: Path) -> bool:
    """Print one model's rows and targets, and say whether all are met."""
    reference = REFERENCES[name]
    inputs = {k: x.repeat(options.batch_size, axis=0) for k, x in reference.timed_inputs.items()}
    shapes = {key: array.shape for key, array in inputs.items()}
    os.environ["CALIB_CACHE_DIR"] = str(scratch)
    runners, seconds, shares = {}, {}, {}
    with ExitStack() as stack:
        for row, backend, exported in contestants(name, options, shapes, scratch):
            program, shares[row] = exported.program, exported.integer_share
            start = time.perf_counter()
            runners[row] = stack.enter_context(ChildRunner(backend, program, options.threads))
            seconds[row] = time.perf_counter() - start
            if row == _OURS:
                start = time.perf_counter()
                with ChildRunner(backend, program, options.threads):
                    cached = time.perf_counter() - start
        if not options.int8_only:
            sqnr = sqnr_db(runners, reference.loader(options.data, "evaluation"), shapes)
            runners.pop(_SAME_SCALES).close()
        rounds = {"warmup": 1, "iterations": options.iterations, "repetitions": options.rounds}
        timings = time_side_by_side(runners, list(inputs.values()), **rounds)

    peak = PEAK_OPERATIONS / np.min(timings.pop(_PEAK).rounds)  # Noise can only lower it.
    work = 2 * np.sum(
        [*multiply_adds(reference.onnx(options.cache), reference.timed_inputs).values()]
    )
    fps = {row: 1000 * options.batch_size / timing.median_ms for row, timing in timings.items()}
    best = max(rate for row, rate in fps.items() if "INT8" in row and "TVM" not in row)
    print(f"\n| {name} | fps | x best peer | Of a peak of {peak / 1e9:.0f} GOP/s | Start, s |")
    print("|---" * 5 + "|")
    for row, rate in fps.items():
        cells = f"{rate:.1f} | {rate / best:.2f} | {rate * work / peak:.0%} | {seconds[row]:.1f}"
        print(f"| {row} | {cells} |")

    is_headline = name.startswith("resnet") and (options.batch_size, options.threads) == (1, 2)
    at_least = {
        "TVM INT8 to the best peer": (fps[_OURS] / best, 1.2 if is_headline else 1),
        "share of the weight multiply-adds in INT8": (shares[_OURS], 0.9),
    }
    if not options.int8_only:
        print("\nSQNR, dB: " + "; ".join(f"{row} {figure:.1f}" for row, figure in sqnr.items()))
        at_least |= {
            "TVM FP32 to ONNX Runtime FP32": (fps[_OUR_FLOAT] / fps[_FLOAT], 0.8),
            "TVM INT8 to ONNX Runtime FP32": (fps[_OURS] / fps[_FLOAT], 2 if is_headline else 1),
            "dB of SQNR above ONNX Runtime's": (sqnr[_OURS] - sqnr[_SAME_SCALES], -0.5),
        }
    at_most = {"seconds to compile": (seconds[_OURS], 60), "seconds from the cache": (cached, 2)}
    verdicts = [(text, x, goal, x >= goal) for text, (x, goal) in at_least.items()]
    verdicts += [(text, x, goal, x < goal) for text, (x, goal) in at_most.items()]
    print()
    for text, figure, goal, met in verdicts:
        print(f"{name}, {text}: {figure:.2f} (target {goal}): {'met' if met else 'MISSED'}")
    return all(met for *_, met in verdicts)


def main() -> int:
    parser = argument_parser(__doc__, CLASSIFIERS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--int8-only", action="store_true", help="no float rows, and no SQNR")
    options = parser.parse_args()
    print(f"{describe_cpu()}, {options.threads} threads, batch {options.batch_size}")
    met = True
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            met &= race(name, options, Path(scratch))
        sys.stdout.flush()
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
