"""One torch model by two routes: through an ONNX file, and through `from_exported_program`.

Both are calibrated with no refinement and built for TVM, and then take turns to be timed.
"""

import argparse
import sys
from collections import Counter
from contextlib import ExitStack
from typing import Any

import calib
from benchmarks.any_cpu import Batches, pieces, sqnr_db
from benchmarks.reference import REFERENCES, Reference, argument_parser
from calib.backends.process import ChildRunner
from calib.comparison.timing import time_side_by_side
from calib.cpus import describe_cpu
from calib.graph.session import Session

_ONNX, _RELAX = "ONNX", "Relax"
_LEAST_SPEED, _MOST_LOST_DB = 0.9, 1.0


def relax_module(reference: Reference) -> Any:
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    examples = tuple(map(torch.tensor, reference.timed_inputs.values()))
    return from_exported_program(torch.export.export(reference.module().eval(), examples))


def single_images(reference: Reference, split: str, options: argparse.Namespace) -> Batches:
    batches = pieces(reference.loader(options.data, split), options.samples)
    return [[image[None]] for [images] in batches for image in images]


def race(name: str, options: argparse.Namespace) -> bool:
    """Print one model's rows, and say whether the Relax route is as good as the other."""
    reference, backend = REFERENCES[name], calib.backend("tvm")
    models = {
        _ONNX: calib.load_model(reference.onnx(options.cache)),
        _RELAX: calib.load_model(relax_module(reference)),
    }
    calibration_data = single_images(reference, "calibration", options)
    samples = single_images(reference, "evaluation", options)
    with Session(models[_ONNX].onnx, reference.outputs[:1]) as session:
        wanted = [session(sample)[0] for sample in samples]

    runners, scores, layers = {}, {}, {}
    with ExitStack() as stack:
        for route, model in models.items():
            calibration = calib.calibrate(model, calibration_data, refine="none")
            quantized = calib.quantize(model, calibration, backend)
            layers[route] = Counter(quantized.plan.formats.values())["w8a8"]
            runner = ChildRunner(backend, quantized._program, options.threads)
            runners[route] = stack.enter_context(runner)
            scores[route] = sqnr_db(runner, samples, wanted)
        rounds = {"warmup": 1, "iterations": options.iterations, "repetitions": options.rounds}
        timings = time_side_by_side(runners, samples[0], **rounds)

    fps = {route: 1000 / timing.median_ms for route, timing in timings.items()}
    for route in models:
        cells = f"{layers[route]} | {scores[route]:.2f} | {fps[route]:.1f}"
        print(f"| {name} | {route} | {cells} | {fps[route] / fps[_ONNX]:.2f} |", flush=True)
    is_as_fast = fps[_RELAX] >= _LEAST_SPEED * fps[_ONNX]
    return is_as_fast and scores[_RELAX] >= scores[_ONNX] - _MOST_LOST_DB


def main() -> int:
    parser = argument_parser(__doc__, ["resnet18", "efficientnet-lite0", "vit-b16"])
    parser.add_argument("--samples", type=int, default=64, help="to use of each split")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--iterations", type=int, default=5)
    options = parser.parse_args()
    if texts := [name for name in options.models if list(REFERENCES[name].timed_inputs) != ["x"]]:
        parser.error(f"{texts[0]} reads no images, and this needs samples of one shape")
    print(f"{describe_cpu()}, {options.threads} threads, batch 1")
    print("| Model | Route | INT8 layers | SQNR, dB | fps | x ONNX route |")
    print("|---" * 6 + "|")
    met = [race(name, options) for name in options.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
