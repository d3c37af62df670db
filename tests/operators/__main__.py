"""Hold backends to ONNX's own operator tests, and to random networks."""

import argparse
import json
import re
import runpy
import sys
from collections import Counter
from itertools import chain

import tests.conftest  # noqa: F401  It turns off telemetry and the cache of compiled models.
from tests.operators.cases import FOLDER, catalogue
from tests.operators.draws import draw_names
from tests.operators.results import BACKENDS, RESULTS, write_results
from tests.operators.suite import TOGETHER, run_draws, run_suite
from tests.operators.trial import FAULTS, REFUSED, RIGHT, Outcome


def main():
    options = _options()
    entries = {name: each for name, each in catalogue().items() if re.search(options.only, name)}
    draws = [name for name in draw_names(range(options.seeds)) if re.search(options.only, name)]
    parts = {
        "all cases": list(entries),
        "float32 cases": [name for name, entry in entries.items() if entry.dtype == "float32"],
        "draws": draws,
    }
    outcomes = {}
    for backend in options.backends:
        outcomes[backend] = _run(backend, entries, draws, options)
        _summarise(backend, parts, outcomes[backend])
    if options.record:
        write_results(entries, outcomes)
        runpy.run_path(str(RESULTS.parents[2] / "scripts/operator_table.py"), run_name="__main__")
    return any(each.verdict in FAULTS for found in outcomes.values() for each in found.values())


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.operators", description=__doc__)
    add = parser.add_argument
    add("backends", nargs="*", default=BACKENDS, metavar="BACKEND")
    add("--only", default="", metavar="REGEX", help="by name; only a draw's name has a hyphen")
    add("--seeds", type=int, default=20, help="draws from each family of random networks")
    add("--again", action="store_true", help="skip what was right the last time")
    add("--show", action="store_true", help="run nothing, and print the last outcomes")
    add("--together", type=int, default=TOGETHER, help="how many cases share a model")
    add("--record", action="store_true", help="write results.csv and docs/models.md")
    options = parser.parse_args()
    if options.record and (options.only or set(options.backends) != set(BACKENDS)):
        parser.error("--record takes every case and every backend")
    return options


def _run(backend, entries, draws, options):
    """Each outcome is logged as it comes, so an interrupted run goes on with --again."""
    with (FOLDER / f"{backend}.jsonl").open("a+", buffering=1) as log:
        log.seek(0)
        outcomes = {name: Outcome(*outcome) for name, outcome in map(json.loads, log)}
        suspects = {name for name, outcome in outcomes.items() if outcome.verdict != RIGHT}
        settled = outcomes.keys() - suspects if options.again else ()
        due = set() if options.show else {*entries, *draws}.difference(settled)
        cases = {name: entry for name, entry in entries.items() if name in due}
        for name, outcome in chain(
            run_suite(backend, cases, suspects, options.together),
            run_draws(backend, [name for name in draws if name in due]),
        ):
            outcomes[name] = outcome
            print(json.dumps([name, outcome]), file=log)
    return {name: outcomes[name] for name in (*entries, *draws) if name in outcomes}


def _summarise(backend, parts, outcomes):
    for verdict in (REFUSED, *FAULTS):
        for name, outcome in outcomes.items():
            if outcome.verdict == verdict:
                print(f"{verdict:8} {name}: {' '.join(outcome.detail.split())[:500]}")
    for label, names in parts.items():
        counts = Counter(outcomes[name].verdict for name in names if name in outcomes)
        listed = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (RIGHT, REFUSED, *FAULTS))
        if counts:
            print(f"{backend}, {label}: {listed}")


sys.exit(main())
