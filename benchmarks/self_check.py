"""What checking a build costs, and how close each backend is to ONNX Runtime on the same scales.

A build that raised a false alarm would end the run.
"""

import argparse
import os
import sys
import time
from dataclasses import replace
from functools import partial

import calib
from benchmarks.any_cpu import pieces, sqnr_db
from benchmarks.datasets import single_samples
from benchmarks.reference import CLASSIFIERS, REFERENCES, argument_parser
from calib.backends.process import ChildRunner
from calib.cpus import describe_cpu
from calib.graph.session import Session

_FIRST = "onnxruntime"


def measure(name: str, options: argparse.Namespace) -> bool:
    reference = REFERENCES[name]
    model = calib.load_model(reference.onnx(options.cache))
    load = partial(reference.loader, options.data)
    calibration = calib.calibrate(model, pieces(load("calibration"), options.samples))
    shapes = {key: x.shape for key, x in reference.timed_inputs.items()}
    samples = list(single_samples(load("evaluation", options.samples), list(shapes.values())))
    with Session(model.onnx, reference.outputs[:1]) as session:
        wanted = [session(sample)[0] for sample in samples]

    scores, met = {}, True
    for backend in map(calib.backend, [_FIRST, *options.backends]):
        program = calib.quantize(model, calibration, backend, shapes=shapes)._program
        seconds = []
        for built in (replace(program, probe=None), program):
            start = time.perf_counter()
            with ChildRunner(backend, built, 2) as runner:
                seconds.append(time.perf_counter() - start)
                if built is program:
                    scores[backend.name] = sqnr_db(runner, samples, wanted)
        score, added = scores[backend.name], seconds[1] - seconds[0]
        met &= score > scores[_FIRST] - 3 and added <= max(seconds[0] / 10, 1)
        print(f"| {name} | {backend.name} | {score:.1f} | {seconds[0]:.1f} | {added:+.1f} |")
        sys.stdout.flush()
    return met


def main() -> int:
    parser = argument_parser(__doc__, CLASSIFIERS)
    parser.add_argument("--backends", nargs="+", default=["openvino", "tvm", "relay"])
    parser.add_argument("--samples", type=int, default=32, help="to use of each split")
    options = parser.parse_args()
    os.environ["CALIB_CACHE_DIR"] = ""
    print(describe_cpu())
    print("| Model | Backend | SQNR, dB | Unchecked build, s | The check adds, s |")
    print("|---" * 5 + "|")
    met = [measure(name, options) for name in options.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
