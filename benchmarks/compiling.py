"""How long another checkout of calib takes to compile a program."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from calib.interface.base import Program

_OPEN = """
import pickle, sys, time
import calib
from calib.backends.process import ChildRunner

assert calib.__file__.startswith(sys.argv[1]), f"{sys.argv[1]} is no checkout of calib"
backend, (program, threads) = calib.backend("tvm"), pickle.load(sys.stdin.buffer)
start = time.perf_counter()
with ChildRunner(backend, program, threads):
    print(time.perf_counter() - start)
"""


def seconds_in(checkout: Path, program: Program, threads: int) -> float:
    """From starting a process to a checked build, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        printed = subprocess.check_output(
            [sys.executable, "-c", _OPEN, checkout.resolve()],
            input=pickle.dumps((program, threads)),
            cwd=checkout,
            env=os.environ | {"CALIB_CACHE_DIR": cache},
        )
    return float(printed)
