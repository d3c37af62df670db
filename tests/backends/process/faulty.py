"""ONNX Runtime with a fault that strikes in the child, as no real backend does on demand."""

import ctypes
import os
import resource
import signal
import threading
import time
import warnings
from pathlib import Path

import numpy as np

from calib.backends.process import idle
from calib.errors import BackendUnavailableError, CalibWarning
from calib.interface.base import Backend, Runner
from calib.interface.lookup import backend


class Faulty(Backend):
    """`fault` names a function below; it strikes INT8 on `open`, `run` or `time`."""

    name = "faulty"
    module = "onnxruntime"

    def __init__(self, fault, when="run", *, label=None):
        super().__init__(label=label)
        self.fault, self.when = fault, when

    @property
    def options(self):
        return {**super().options, "fault": self.fault, "when": self.when}

    def placement(self, target):
        return backend("onnxruntime").placement(target)

    def open(self, program, threads):
        faults = {} if program.precision == "fp32" else {self.when: globals()[self.fault]}
        faults.get("open", harmless)([])
        return _FaultyRunner(backend("onnxruntime").open(program, threads), faults)

    def save(self, program, path):
        backend("onnxruntime").save(program, path)


class Missing(Faulty):
    name = "missing"
    module = "a_package_that_is_not_installed"


class _FaultyRunner(Runner):
    def __init__(self, real, faults):
        super().__init__(real.inputs)
        self._real, self._faults = real, faults

    def _run(self, inputs):
        return self._faults.get("run", harmless)(self._real(inputs))

    def time(self, inputs, iterations):
        self._faults.get("time", harmless)([])
        return super().time(inputs, iterations)

    def close(self):
        self._real.close()


def harmless(outputs):
    return outputs


def crash(outputs):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, b"last words \xff\n")
    os.kill(os.getpid(), signal.SIGSEGV)


def get_killed(outputs):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(outputs):
    """Sleeps while it holds the GIL, as stuck native code may."""
    if marker := os.environ.get("HANG_MARKER"):
        Path(marker).touch()
    ctypes.PyDLL(None).sleep(120)


def complain(outputs):
    raise RuntimeError("no kernel for [red]Conv")


def no_device(outputs):
    raise BackendUnavailableError("there is no device")


def chatter(outputs):
    print("noise" * 100_000, flush=True)
    warnings.warn("mind the gap", CalibWarning, stacklevel=1)
    return outputs


def spin(outputs):
    def burn():
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            pass
        Path(os.environ["SPIN_MARKER"]).touch()

    idle._WINDOW_SECONDS = 0.3  # Other tests may keep the thread from a core for a shorter while.
    threading.Thread(target=burn).start()
    return outputs


def negate(outputs):
    return [-output for output in outputs]


def nan(outputs):
    return [np.full_like(output, np.nan) for output in outputs]
