"""What each way of keeping INT8 sums from overflowing without VNNI costs, in SQNR and in speed.

The graph's SQNR is from a run node by node, whose sums are exact as VNNI's are.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from unittest import mock

import numpy as np

import calib
from benchmarks.reference import CLASSIFIERS, REFERENCES, argument_parser
from calib.backends.process import ChildRunner
from calib.comparison.timing import time_side_by_side
from calib.cpus import describe_cpu
from calib.formats import encoding
from calib.formats.format import INT8_WEIGHTS
from calib.graph.session import Session
from calib.graph.storage import read_onnx
from calib.interface.base import Program
from calib.metrics import Sqnr

_WHOLE, _BATCH = "whole int8", 8
Batches = list[list[np.ndarray]]


def ways(model: calib.Model, batches: Batches) -> Iterator[tuple[str, str, Program]]:
    """The runtime, the way, and its program."""
    calibration = calib.calibrate(model, batches, formats="w8a8")
    whole = {INT8_WEIGHTS: calibration.adjustments.rounded(INT8_WEIGHTS)}
    unpaired = replace(calibration.adjustments, roundings=whole)

    def program(runtime: str, calibration: calib.Calibration, **options: str) -> Program:
        return calib.quantize(model, calibration, runtime, **options)._program

    def seven_bits(weights: np.ndarray, axis: int) -> np.ndarray:
        return calib.Encoding.of_weights(INT8_WEIGHTS, weights, axis).scale * np.float32(127 / 63.9)

    for runtime in ("onnxruntime", "openvino"):
        yield runtime, _WHOLE, program(runtime, calibration, target="avx512-vnni")
        yield runtime, "limited pairs", program(runtime, calibration)
    yield "onnxruntime", "uint8", program("onnxruntime", replace(calibration, adjustments=unpaired))
    with mock.patch.object(encoding, "smallest_paired_scales", seven_bits):
        narrow = program("openvino", calib.calibrate(model, batches, formats="w8a8"))
    yield "openvino", "7 bits", narrow


def pieces(loader: calib.DataLoader, samples: int) -> Batches:
    starts = ((batch, start) for batch in loader for start in range(0, len(batch[0]), _BATCH))
    cut = ([x[start : start + _BATCH] for x in batch] for batch, start in starts)
    return list(islice(cut, samples // _BATCH))


def sqnr_db(run: Callable, batches: Batches, wanted: list[np.ndarray]) -> float:
    score = Sqnr()
    for batch, logits in zip(batches, wanted, strict=True):
        score.update(run(batch)[0], logits)
    return score.value


def measure(name: str, options: argparse.Namespace) -> None:
    reference = REFERENCES[name]
    model = calib.load_model(reference.onnx(options.cache))
    load = partial(reference.loader, options.data)
    batches = pieces(load("evaluation"), options.samples)
    with Session(model.onnx, reference.outputs[:1]) as session:
        wanted = [session(batch)[0] for batch in batches]
    figures, runners = {}, {}
    with ExitStack() as stack:
        for runtime, way, program in ways(model, pieces(load("calibration"), options.samples)):
            row = f"{runtime} | {way}"
            with Session(
                read_onnx(program.graph), reference.outputs[:1], optimise=False
            ) as literal:
                exact = sqnr_db(literal, batches, wanted)
            # Whole weights must run even where they overflow, which calib would refuse.
            forced = replace(program, target=None, probe=None)
            runners[row] = stack.enter_context(ChildRunner(calib.backend(runtime), forced, 2))
            figures[row] = f"{exact:.1f} | {sqnr_db(runners[row], batches, wanted):.1f}"
        inputs = list(reference.timed_inputs.values())
        timings = time_side_by_side(runners, inputs, warmup=2, iterations=3, repetitions=9)
    for row in sorted(figures, key=lambda row: row.split()[0]):
        speed = timings[f"{row.split()[0]} | {_WHOLE}"].median_ms / timings[row].median_ms
        print(f"| {name} | {row} | {figures[row]} | {speed:.2f} |", flush=True)


def main() -> None:
    parser = argument_parser(__doc__, CLASSIFIERS)
    parser.add_argument("--samples", type=int, default=96, help="to use of each split")
    options = parser.parse_args()
    print(describe_cpu())
    print("| Model | Runtime | Weights | The graph's SQNR | SQNR here | Speed here |")
    print("|---" * 6 + "|")
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
