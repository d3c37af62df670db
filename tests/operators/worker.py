"""A long-lived process that tries cases, so that a crash or a hang costs one request only."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import onnx

from tests.operators.cases import Case
from tests.operators.draws import try_draw
from tests.operators.trial import Outcome, try_cases

_PATIENCE_SECONDS = 240
UNREADABLE = "unreadable"  # By the worker's older onnx or ONNX Runtime.


class Worker:
    """Starts at its first request, and again after a crash."""

    def __init__(self, backend, python=sys.executable):
        self._command = [python, "-m", __name__, backend, onnx.__version__]
        self._process = None

    def __call__(self, jobs):
        """An outcome for each job. They are all the paths of cases, or all the names of draws."""
        if self._process is None:
            self._process = subprocess.Popen(
                self._command,
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        print(json.dumps(list(map(str, jobs))), file=self._process.stdin, flush=True)
        ready, _, _ = select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)
        if ready and (answer := self._process.stdout.readline()):
            return [Outcome(*each) for each in json.loads(answer)]
        status = self.close()
        return [Outcome("crashed", f"exit status {status}" if ready else "it hung")] * len(jobs)

    def close(self):
        process, self._process = self._process, None
        if process is None:
            return None
        try:
            process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
        return process.returncode


def _serve(backend, collected_with):
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Compilers print.
    for request in map(json.loads, sys.stdin):
        if request[0].endswith(".onnx"):
            outcomes = _try_files(request, backend, collected_with)
        else:
            outcomes = [try_draw(name, backend) for name in request]
        print(json.dumps(outcomes), file=answers, flush=True)


def _try_files(paths, backend, collected_with):
    cases = [Case.load(Path(path)) for path in paths]
    if collected_with != onnx.__version__:
        cases = [case.at_opset(onnx.defs.onnx_opset_version()) for case in cases]
        if not all(case.passes_on_plain_runtime() for case in cases):
            return [Outcome(UNREADABLE)] * len(cases)
    return try_cases(cases, backend)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
