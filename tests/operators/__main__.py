"""Hold backends to ONNX's own operator tests: python -m tests.operators [BACKEND ...]"""

import argparse
import json
import re
import sys
from collections import Counter

import tests.conftest  # noqa: F401  It turns off telemetry and the cache of compiled models.
from tests.operators.cases import FOLDER, catalogue
from tests.operators.suite import TOGETHER, run_suite
from tests.operators.trial import FAULTS, REFUSED, RIGHT, Outcome

BACKENDS = ("onnxruntime", "openvino", "relay", "tvm")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.operators", description=__doc__)
    parser.add_argument("backends", nargs="*", default=BACKENDS, metavar="BACKEND")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases, by name")
    parser.add_argument("--again", action="store_true", help="skip what was right the last time")
    parser.add_argument("--show", action="store_true", help="run nothing; print the last outcomes")
    parser.add_argument("--together", type=int, default=TOGETHER, help="cases in one model")
    options = parser.parse_args()
    entries = {name: each for name, each in catalogue().items() if re.search(options.only, name)}
    faults = 0
    for backend in options.backends:
        outcomes = _run(backend, entries, options)
        _summarise(backend, entries, outcomes)
        faults += sum(outcome.verdict in FAULTS for outcome in outcomes.values())
    return bool(faults)


def _run(backend, entries, options):
    """Each outcome is logged as it comes, so an interrupted run goes on with --again."""
    with (FOLDER / f"{backend}.jsonl").open("a+", buffering=1) as log:
        log.seek(0)
        outcomes = {name: Outcome(*outcome) for name, outcome in map(json.loads, log)}
        suspects = {name for name, outcome in outcomes.items() if outcome.verdict != RIGHT}
        due = {
            name: entry
            for name, entry in entries.items()
            if not options.show and (not options.again or name in suspects or name not in outcomes)
        }
        for name, outcome in run_suite(backend, due, suspects, options.together):
            outcomes[name] = outcome
            print(json.dumps([name, outcome]), file=log)
    return {name: outcomes[name] for name in entries if name in outcomes}


def _summarise(backend, entries, outcomes):
    for verdict in (REFUSED, *FAULTS):
        for name, outcome in outcomes.items():
            if outcome.verdict == verdict:
                print(f"{verdict:8} {name}: {' '.join(outcome.detail.split())[:300]}")
    for label, dtypes in (("all", None), ("float32", "float32")):
        counts = Counter(
            outcome.verdict
            for name, outcome in outcomes.items()
            if dtypes in (None, entries[name].dtype)
        )
        listed = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (RIGHT, REFUSED, *FAULTS))
        print(f"{backend}, {label}: {listed}")


sys.exit(main())
