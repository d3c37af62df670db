"""Does the default gate predict lost accuracy? Each model is judged sound, and ruined by degrees.

A model is ruined by multiplying all its activations' ranges: above 1 that coarsens the rounding,
and below 1 it clips. Each variant runs once on ONNX Runtime. Its outputs are then judged with the
labels and without, on all samples and on small sets of them. Nothing is timed.
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

import calib
from benchmarks.reference import CLASSIFIERS, REFERENCES, argument_parser
from calib.comparison.entry import Entry
from calib.comparison.limits import Limits
from calib.comparison.reference import Reference
from calib.comparison.samples import Samples
from calib.data import record
from calib.data.spool import Spool
from calib.graph.session import Session
from calib.signature import TensorSpec

FACTORS = (1.0, 0.5, 2.0, 4.0, 8.0)
FEW = 25
TITLES = (
    *("Model", "Ranges", "SQNR", "Centred", "Flipped", "Estimated drop", "Drop"),
    *("Without labels", "With labels"),
)
_BY_NUMBER = [TensorSpec("number", np.dtype("int64"), ("N", 1))]


def judge(wanted: np.ndarray, got: np.ndarray, labels: np.ndarray | None) -> calib.Row:
    """What `compare` says of a row with these logits. The stand-in models look them up."""

    def replay(logits: np.ndarray) -> Callable:
        return lambda inputs: [logits[inputs[0][:, 0]]]

    numbers = calib.as_loader(np.arange(len(wanted))[:, None], labels=labels)
    with record(numbers, _BY_NUMBER) as recording, closing(Spool(bounded=True)) as spool:
        samples = Samples(recording, _BY_NUMBER, _BY_NUMBER, FEW, {})
        reference = Reference(replay(wanted), samples, spool, ["logits"], None)
        entry = Entry(calib.Row("onnxruntime", "int8"))
        entry.add_scores(reference.score(replay(got), entry.name), reference.scores)
    return Limits().gate(reference).judge(entry.row)


def verdicts(wanted: np.ndarray, got: np.ndarray, labels: np.ndarray | None) -> str:
    """On all samples, and then how many of the disjoint small sets pass."""
    order = np.random.default_rng(0).permutation(len(wanted))
    sets = order[: len(order) // FEW * FEW].reshape(-1, FEW)
    few = [judge(wanted[x], got[x], None if labels is None else labels[x]).passed for x in sets]
    return f"{'pass' if judge(wanted, got, labels).passed else 'FAIL'}, {sum(few)}/{len(few)}"


def figures(wanted: np.ndarray, got: np.ndarray, labels: np.ndarray) -> list[str]:
    row = judge(wanted, got, labels)
    low, high = row.drop_interval
    return [
        f"{row.sqnr_db:.1f}",
        f"{row.output_centred_sqnr_db['logits']:.1f}",
        f"{100 * (1 - row.agreement):.1f}",
        f"{100 * row.estimated_drop:.1f}",
        f"{100 * row.drop:.1f} ({100 * low:.1f} to {100 * high:.1f})",
        verdicts(wanted, got, None),
        verdicts(wanted, got, labels),
    ]


def default_calibration(name: str, model: calib.Model, options: argparse.Namespace):
    """It is kept in the cache folder."""
    path = options.cache / f"{name}.calib"
    if not path.exists():
        calib.calibrate(model, REFERENCES[name].loader(options.data, "calibration")).save(path)
    return calib.Calibration.load(path)


def measure(name: str, options: argparse.Namespace) -> None:
    model = calib.load_model(REFERENCES[name].onnx(options.cache))
    calibration = default_calibration(name, model, options)
    data = calib.as_loader(
        REFERENCES[name].loader(options.data, options.split), limit=options.limit
    )
    batches, label_batches = zip(*data.labelled(), strict=True)
    labels = np.concatenate(label_batches)
    with Session(model.original(), ["logits"]) as run:
        wanted = np.concatenate([run(batch)[0] for batch in batches])
    for factor in options.factors:
        ranges = {x: (factor * a, factor * b) for x, (a, b) in calibration.ranges.items()}
        with calib.quantize(model, replace(calibration, ranges=ranges)).open(
            options.threads
        ) as run:
            got = np.concatenate([run(batch)[0] for batch in batches])
        cells = [f"{name}, {len(labels)}", f"x{factor:g}", *figures(wanted, got, labels)]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argument_parser(__doc__, CLASSIFIERS)
    parser.add_argument("--split", choices=("evaluation", "calibration"), default="evaluation")
    parser.add_argument("--limit", type=int, help="the most samples to judge on")
    parser.add_argument("--factors", type=float, nargs="+", default=FACTORS)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print("|", " | ".join(TITLES), "|")
    print("|---" * len(TITLES) + "|")
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
