"""Peak memory of the default calibration, on the data and on ten times as much.

With `--rounds`, also the time of entropy calibration beside a plain float pass. Each job runs in a
fresh process, from the model's path and the data's files to its result.
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.fresh import Cost, cost
from benchmarks.reference import REFERENCES, argument_parser
from calib import calibrate

Batches = Iterator[list[np.ndarray]]
Job = Callable[[Path, Batches], None]

MOST_GROWTH = 0.1
_MOST_FLOAT_PASSES, _MOST_GIGABYTES = 2, 2


def float_pass(model: Path, batches: Batches) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    for batch in batches:
        session.run(None, dict(zip(names, batch, strict=True)))


def entropy_calibration(model: Path, batches: Batches) -> None:
    calibrate(model, batches, calibrator="entropy", refine="none")


def default_calibration(model: Path, batches: Batches) -> None:
    calibrate(model, batches)


def measure(
    job: Job, name: str, cache: Path, data: Path, samples: int | None, passes: int = 1
) -> Cost:
    return cost(partial(_run, job, name, REFERENCES[name].onnx(cache), data, samples, passes))


def _run(job: Job, name: str, model: Path, data: Path, samples: int | None, passes: int) -> None:
    loader = REFERENCES[name].loader(data, "calibration", samples)
    job(model, (batch for _ in range(passes) for batch in loader))


def peaks(name: str, cache: Path, data: Path, samples: int | None) -> tuple[float, float]:
    """The GB that calibrating takes with default settings, and with ten times the data."""
    once, tenfold = (measure(default_calibration, name, cache, data, samples, n) for n in (1, 10))
    return once.gigabytes, tenfold.gigabytes


def entropy_is_cheap(name: str, cache: Path, data: Path, samples: int | None, rounds: int) -> bool:
    ratios, gigabytes = [], []
    for _ in range(rounds):
        plain = measure(float_pass, name, cache, data, samples)
        entropy = measure(entropy_calibration, name, cache, data, samples)
        ratios.append(entropy.seconds / plain.seconds)
        gigabytes.append(entropy.gigabytes)
    ratio, peak = statistics.median(ratios), statistics.median(gigabytes)
    print(
        f"{name}, entropy: {ratio:.2f} x a float pass (target {_MOST_FLOAT_PASSES}), "
        f"{peak:.2f} GB (target {_MOST_GIGABYTES})",
        flush=True,
    )
    return ratio <= _MOST_FLOAT_PASSES and peak < _MOST_GIGABYTES


def main() -> int:
    parser = argument_parser(__doc__, ["resnet50"])
    parser.add_argument("--samples", type=int, help="of the calibration split; by default all")
    parser.add_argument("--rounds", type=int, default=0, help="of entropy beside a float pass")
    options = parser.parse_args()
    met = True
    for name in options.models:
        where = (name, options.cache, options.data, options.samples)
        once, tenfold = peaks(*where)
        growth = tenfold / once - 1
        print(
            f"{name}: {once:.2f} GB, and {tenfold:.2f} GB on ten times the data: "
            f"{growth:+.1%} (target {MOST_GROWTH:.0%})",
            flush=True,
        )
        met &= growth <= MOST_GROWTH
        if options.rounds:
            met &= entropy_is_cheap(*where, options.rounds)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
