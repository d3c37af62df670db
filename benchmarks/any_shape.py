"""One saved TVM library at several lengths, beside a build for each length alone.

The library's usual length is none of them, so it runs its code for any shape. The two take turns.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import calib
from benchmarks.any_cpu import pieces
from benchmarks.reference import REFERENCES, argument_parser
from calib.comparison.timing import time_side_by_side
from calib.cpus import describe_cpu, physical_cores

_ANY, _FIXED = "any length", "this length"
_MOST_TIME = 1.1


def race(name: str, options: argparse.Namespace, library: Path) -> bool:
    """Print one model's rows, and say whether the library is near enough at every length."""
    reference, backend = REFERENCES[name], calib.backend("tvm")
    model = calib.load_model(reference.onnx(options.cache))
    data = pieces(reference.loader(options.data, "calibration"), options.samples)
    calibration = calib.calibrate(model, data, refine="none")

    def quantized(length: int) -> calib.QuantizedModel:
        shapes = dict.fromkeys(reference.timed_inputs, (1, length))
        return calib.quantize(model, calibration, backend, shapes=shapes)

    general = quantized(next(n for n in range(64, 128) if n not in options.lengths))
    general.save(library)
    ratios = []
    with backend.open_saved(general._program, library) as any_length:
        for length in options.lengths:
            inputs = [np.resize(x, (1, length)) for x in reference.timed_inputs.values()]
            with quantized(length).open() as fixed:
                runners = {_ANY: any_length, _FIXED: fixed}
                rounds = {"iterations": options.iterations, "repetitions": options.rounds}
                timings = time_side_by_side(runners, inputs, **rounds)
                difference = np.abs(any_length(inputs)[0] - fixed(inputs)[0]).max()
            free_ms, fixed_ms = (timings[each].median_ms for each in runners)
            ratios.append(free_ms / fixed_ms)
            cells = f"{free_ms:.2f} | {fixed_ms:.2f} | {ratios[-1]:.2f} | {difference:.1e}"
            print(f"| {name} | {length} | {cells} |", flush=True)
    return max(ratios) <= _MOST_TIME


def main() -> int:
    parser = argument_parser(__doc__, ["distilbert"])
    parser.add_argument("--lengths", type=int, nargs="+", default=[16, 77, 128])
    parser.add_argument("--samples", type=int, default=32, help="to calibrate on")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--iterations", type=int, default=10)
    options = parser.parse_args()
    if others := [name for name in options.models if "x" in REFERENCES[name].timed_inputs]:
        parser.error(f"{others[0]} reads no tokens")
    print(f"{describe_cpu()}, {physical_cores()} threads, batch 1")
    print(f"| Model | Tokens | For {_ANY}, ms | For {_FIXED}, ms | Ratio | Largest difference |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        met = [race(name, options, Path(folder, f"{name}.so")) for name in options.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
