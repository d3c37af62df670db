"""calib's defaults beside NNCF and ONNX Runtime's quantizer, and held to their targets.

Each row goes to stderr as soon as it is known. Stdout gets each model's figures when it is done,
and at the end the table of targets. The exit status is 1 if a target is missed or a step fails.
"""

import argparse
import sys
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contest import PARTS, Contest
from benchmarks.fresh import import_ahead
from benchmarks.reference import REFERENCES, argument_parser
from benchmarks.scorecard import COLUMNS, Row, Scorecard, table_head, table_line
from calib.cpus import describe_cpu

# NNCF imports its torch backend even for an ONNX model.
_QUANTIZERS = ("benchmarks.contest", "onnxruntime.quantization", "nncf.onnx", "nncf.torch")


def measure(name: str, options: argparse.Namespace) -> Scorecard:
    try:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as resources:
            return Contest(name, options, Path(scratch), resources).run()
    except Exception as error:  # The model or its data cannot be had. The others still can.
        traceback.print_exc()
        return Scorecard({"FP32": Row(note=f"failed: {type(error).__name__}", failed=True)})


def main() -> int:
    parser = argument_parser(__doc__, list(REFERENCES))
    parser.add_argument("--calibration-samples", type=int, help="by default all")
    parser.add_argument("--evaluation-samples", type=int, help="by default all")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=(), help="parts to leave out")
    parser.add_argument("--threads", type=int, default=2, help="for each runtime")
    parser.add_argument("--rounds", type=int, default=9, help="of timing, in which rows alternate")
    parser.add_argument("--iterations", type=int, default=3, help="timed runs in a round")
    options = parser.parse_args()
    import_ahead(_QUANTIZERS)

    print(
        f"{describe_cpu()}, {options.threads} threads, batch 1. Samples: "
        f"{options.calibration_samples or 'all'} to calibrate, "
        f"{options.evaluation_samples or 'all'} to evaluate.\n\n{table_head(COLUMNS)}",
        flush=True,
    )
    cards = {}
    for name in options.models:
        cards[name] = card = measure(name, options)
        for title, row in card.rows.items():
            print(table_line([name, title, *row.cells()]), flush=True)
        print(table_line([name, *card.verdicts().values()]), file=sys.stderr, flush=True)

    print(f"\n{table_head(Scorecard().verdicts())}")
    for name, card in cards.items():
        print(table_line([name, *card.verdicts().values()]))
    missed = any(each.met is False for card in cards.values() for each in card.verdicts().values())
    failed = any(row.failed for card in cards.values() for row in card.rows.values())
    return 1 if missed or failed else 0


if __name__ == "__main__":
    sys.exit(main())
