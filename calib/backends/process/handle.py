"""The parent's side: a `Runner` whose model lives in a child process."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from calib.backends.process import wire
from calib.backends.process.connection import Connection
from calib.data.conform import conform_inputs
from calib.errors import BackendError
from calib.interface.base import Backend, Program, Runner

DEFAULT_TIMEOUT = 600.0


class ChildRunner(Runner):
    """Builds and runs a program in a child process.

    `timeout` bounds each request in seconds: the build, one run, or one call of `time`. A child
    that crashes or hangs is ended, and the request raises a `BackendError` that says why.
    """

    def __init__(
        self,
        backend: Backend,
        program: Program,
        threads: int | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(program.inputs)
        self._program = program  # Its files must outlive the child, which may read them again.
        request = {"do": "open", **_describe(backend, program), "threads": threads}
        self._child = Connection(backend.interpreter(), timeout)
        try:
            self._child.request("building the model", request)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def timeout(self) -> float | None:
        return self._child.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._child.timeout = seconds

    def time(self, inputs: Sequence[np.ndarray], iterations: int) -> list[float]:
        """The seconds that each run took, measured inside the child."""
        request = {"do": "time", "iterations": iterations}
        arrays = conform_inputs(inputs, self.inputs)
        reply, _ = self._child.request("timing the model", request, arrays)
        return reply["seconds"]

    def wait_until_idle(self) -> bool:
        """Wait until the child's threads stop spinning. False if they did not in time."""
        reply, _ = self._child.request("coming to rest", {"do": "rest"})
        return reply["idle"]

    def close(self) -> None:
        self._child.close()

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        _, outputs = self._child.request("running the model", {"do": "run"}, inputs)
        return outputs


def call_in_child(backend: Backend, method: str, program: Program, **arguments: Any) -> Any:
    """Call `backend.method(program, **arguments)` in a child. Arguments and result go as JSON."""
    request = {"do": "call", "method": method, "with": arguments}
    return _ask_once(backend, program, request)["result"]


def save_in_child(backend: Backend, program: Program, path: Path) -> None:
    """Save the program and check the file, for a backend that lives in another Python."""
    _ask_once(backend, program, {"do": "save", "path": path})


def _ask_once(backend: Backend, program: Program, request: wire.Header) -> wire.Header:
    with closing(Connection(backend.interpreter(), timeout=None)) as child:
        reply, _ = child.request("building the model", request | _describe(backend, program))
    return reply


def _describe(backend: Backend, program: Program) -> wire.Header:
    return {
        "backend": _import_name(type(backend)),
        "options": backend.options,
        "program": wire.encode_program(program),
    }


def _import_name(kind: type[Backend]) -> str:
    if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        raise BackendError(
            f"a child process cannot import {kind.__name__}: define it at the top level of a"
            " module other than the main script"
        )
    return f"{kind.__module__}:{kind.__qualname__}"
