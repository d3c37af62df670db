"""Running many cases on one backend in few builds."""

import os
import sys
from contextlib import closing
from itertools import groupby

from tests.operators.trial import RIGHT
from tests.operators.worker import UNREADABLE, Worker

# Most of a case's cost is the same for any model, so cases share one.
TOGETHER = 12


def run_suite(backend, entries, suspects=(), together=TOGETHER):
    """Yield each case's name and outcome. The `suspects` are likely to fail, and run alone."""
    with closing(_nearest_worker(backend)) as near, closing(Worker(backend)) as far:

        def settle(names, worker):
            outcomes = worker([entries[name].path for name in names])
            if outcomes[0].verdict == UNREADABLE and len(names) == 1:
                unreadable.extend(names)
            elif len(names) == 1:
                yield names[0], outcomes[0]
            else:
                pairs = list(zip(names, outcomes, strict=True))
                yield from (pair for pair in pairs if pair[1].verdict == RIGHT)
                for name in (name for name, outcome in pairs if outcome.verdict != RIGHT):
                    yield from settle([name], worker)

        unreadable = []
        for names, worker in ((list(entries), near), (unreadable, far)):
            for group in _groups(entries, [n for n in names if n not in suspects], together):
                yield from settle(group, worker)
            for name in [name for name in names if name in suspects]:
                yield from settle([name], worker)


def run_draws(backend, names):
    """Likewise for random networks."""
    with closing(_nearest_worker(backend)) as worker:
        for name in names:
            yield name, *worker([name])


def _nearest_worker(backend):
    """In its own Python, Relay needs no new child for each build."""
    python = os.environ.get("CALIB_RELAY_PYTHON") if backend == "relay" else None
    return Worker(backend, python or sys.executable)


def _groups(entries, names, size):
    """A model has one opset."""

    def opset(name):
        return entries[name].opset

    for _, same in groupby(sorted(names, key=opset), opset):
        alike = list(same)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
