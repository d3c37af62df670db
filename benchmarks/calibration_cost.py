"""Time and peak memory of entropy calibration, beside a plain float pass over the same images.

Each job runs in a fresh process, from the model's path and the image files to its result.
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.reference import REFERENCES, argument_parser
from calib import calibrate

Job = Callable[[Path, Iterator[list[np.ndarray]]], None]


def float_pass(model: Path, batches: Iterator[list[np.ndarray]]) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    for batch in batches:
        session.run(None, dict(zip(names, batch, strict=True)))


def entropy_calibration(model: Path, batches: Iterator[list[np.ndarray]]) -> None:
    calibrate(model, batches, calibrator="entropy", refine="none")


def _measure_here(job: Job, name: str, model: Path, data: Path, passes: int) -> tuple[float, float]:
    loader = REFERENCES[name].loader(data, "calibration")
    start = time.perf_counter()
    job(model, (batch for _ in range(passes) for batch in loader))
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure(job: Job, name: str, model: Path, data: Path, passes: int = 1) -> tuple[float, float]:
    """The job's seconds, and its process's peak memory in GB."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_measure_here, job, name, model, data, passes).result()


def main() -> int:
    parser = argument_parser(__doc__, ["resnet50"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    met = True
    for name in options.models:
        where = (name, REFERENCES[name].onnx(options.cache), options.data)
        ratios, peaks = [], []
        for _ in range(options.rounds):
            plain, _ = measure(float_pass, *where)
            seconds, peak = measure(entropy_calibration, *where)
            ratios.append(seconds / plain)
            peaks.append(peak)
            print(
                f"{name}: float {plain:.1f} s, entropy {seconds:.1f} s, {peak:.2f} GB", flush=True
            )
        ratio, peak = statistics.median(ratios), statistics.median(peaks)
        print(
            f"{name}: {ratio:.2f} x a float pass (target 2), {peak:.2f} GB (target 2)", flush=True
        )
        _, tenfold = measure(entropy_calibration, *where, passes=10)
        growth = tenfold / peak - 1
        print(f"{name}: ten times the data: {tenfold:.2f} GB, {growth:+.1%} (target 10%)")
        met &= ratio <= 2 and peak < 2 and growth <= 0.1
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
