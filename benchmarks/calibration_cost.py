"""Peak memory of calibrating, on the data and on ten times as much.

The second is measured in a fresh process, and in one that has calibrated before. With `--rounds`,
also the time of entropy calibration beside a plain float pass. Each job runs from the model's path
and the data's files to its result.
"""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.fresh import Cost, cost
from benchmarks.reference import REFERENCES, argument_parser
from calib import Calibration, calibrate

Batches = Iterator[list[np.ndarray]]
Job = Callable[[Path, Batches], object]

MOST_GROWTH = 0.1
_MOST_FLOAT_PASSES, _MOST_GIGABYTES = 1.5, 2


def float_pass(model: Path, batches: Batches) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    for batch in batches:
        session.run(None, dict(zip(names, batch, strict=True)))


def entropy_calibration(model: Path, batches: Batches) -> Calibration:
    return calibrate(model, batches, calibrator="entropy", refine="none")


def default_calibration(model: Path, batches: Batches) -> Calibration:
    return calibrate(model, batches)


CALIBRATIONS: dict[str, Job] = {"entropy": entropy_calibration, "default": default_calibration}


def measure(
    job: Job, name: str, cache: Path, data: Path, samples: int | None, passes: Sequence[int] = (1,)
) -> Cost:
    """The cost of one process that does the job once for each number of `passes` over the data."""
    return cost(partial(_run, job, name, REFERENCES[name].onnx(cache), data, samples, passes))


def _run(
    job: Job, name: str, model: Path, data: Path, samples: int | None, passes: Sequence[int]
) -> None:
    loader = REFERENCES[name].loader(data, "calibration", samples)
    results = []  # Earlier ones are kept, as a user would keep them.
    for count in passes:
        results.append(job(model, (batch for _ in range(count) for batch in loader)))


def peaks(
    name: str, cache: Path, data: Path, samples: int | None, job: Job = default_calibration
) -> tuple[float, float]:
    """The GB that calibrating takes, and with ten times the data."""
    once, tenfold = (measure(job, name, cache, data, samples, [n]) for n in (1, 10))
    return once.gigabytes, tenfold.gigabytes


def memory_is_flat(kind: str, name: str, cache: Path, data: Path, samples: int | None) -> bool:
    once, tenfold = peaks(name, cache, data, samples, CALIBRATIONS[kind])
    again = measure(CALIBRATIONS[kind], name, cache, data, samples, [1, 10]).gigabytes
    print(
        f"{name}, {kind}: {once:.2f} GB. On ten times the data, {tenfold / once - 1:+.1%} in a "
        f"fresh process and {again / once - 1:+.1%} in the same (target {MOST_GROWTH:.0%})",
        flush=True,
    )
    return max(tenfold, again) / once - 1 <= MOST_GROWTH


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
    parser.add_argument(
        "--memory",
        nargs="*",
        choices=CALIBRATIONS,
        default=[*CALIBRATIONS],
        help="whose to measure",
    )
    options = parser.parse_args()
    met = True
    for name in options.models:
        where = (name, options.cache, options.data, options.samples)
        for kind in options.memory:
            met &= memory_is_flat(kind, *where)
        if options.rounds:
            met &= entropy_is_cheap(*where, options.rounds)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
