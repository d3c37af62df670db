"""TVM INT8 beside ONNX Runtime, in alternating rounds, each in a process of its own."""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import calib
from benchmarks.reference import REFERENCES, argument_parser
from calib.backends.export import export
from calib.backends.process import ChildRunner
from calib.comparison.host import describe_cpu
from calib.comparison.timing import time_side_by_side

ROWS = [
    (backend, precision) for backend in ("onnxruntime", "tvm") for precision in ("fp32", "int8")
]


def main() -> int:
    parser = argument_parser(__doc__, ["resnet18", "resnet50"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(f"{describe_cpu()}, {options.threads} threads, batch {options.batch_size}\n")
    print("| Model | Backend | fps | x ONNX Runtime FP32 | Build, s |\n|---|---|---|---|---|")
    met = True
    for name in options.models:
        reference = REFERENCES[name]
        model = calib.load_model(reference.onnx(options.cache))
        loader = reference.loader(options.data, "calibration")
        calibration = calib.calibrate(model, loader, refine="none", limit=32)
        inputs = {
            k: x.repeat(options.batch_size, axis=0) for k, x in reference.timed_inputs.items()
        }
        shapes = {key: array.shape for key, array in inputs.items()}

        runners, build_seconds = {}, {}
        with ExitStack() as stack:
            for backend_name, precision in ROWS:
                row, backend = f"{backend_name} {precision}", calib.backend(backend_name)
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                start = time.perf_counter()
                done = export(
                    backend, model, calibration, folder, precision=precision, shapes=shapes
                )
                runners[row] = stack.enter_context(
                    ChildRunner(backend, done.program, options.threads)
                )
                build_seconds[row] = time.perf_counter() - start
            timings = time_side_by_side(runners, list(inputs.values()), repetitions=options.rounds)

        fps = {row: 1000 * options.batch_size / timing.median_ms for row, timing in timings.items()}
        ratios = {row: value / fps["onnxruntime fp32"] for row, value in fps.items()}
        for row in fps:
            cells = f"{fps[row]:.1f} | {ratios[row]:.2f} | {build_seconds[row]:.1f}"
            print(f"| {name} | {row} | {cells} |", flush=True)
        met &= ratios["tvm int8"] >= 2 and build_seconds["tvm int8"] < 60
    print(f"\nTVM INT8 at 2 x ONNX Runtime FP32, built in under 60 s: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
