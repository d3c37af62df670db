"""The child's side: build one program, then answer requests until the parent hangs up."""

from __future__ import annotations

import fcntl
import gc
import io
import os
import pkgutil
import signal
import socket
import sys
import warnings
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

import numpy as np

from calib.backends.check import open_checked, save_checked
from calib.backends.process import wire
from calib.backends.process.idle import wait_until_idle
from calib.errors import CalibError, CalibWarning
from calib.interface.base import Backend, Runner


def serve(descriptor: int) -> None:
    """Answer requests on the socket with this file descriptor."""
    _die_with_parent()
    # A helper process that inherited the socket would hide our death from the parent.
    os.set_inheritable(descriptor, False)
    with ExitStack() as resources, suppress(EOFError, ConnectionError):
        channel = resources.enter_context(socket.socket(fileno=descriptor))
        stream = resources.enter_context(channel.makefile("rwb"))
        session = _Session(resources)
        while True:
            session.answer(stream)


def _die_with_parent() -> None:
    """Have the kernel send SIGIO to our process group when the parent's end of stdin closes.

    On Linux that is fatal even while native code holds the GIL, which a watching thread is not.
    """
    lifeline = os.dup(sys.stdin.fileno())
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        sys.exit()  # The parent went before the signal was armed.


class _Session:
    runner: Runner

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources

    def answer(self, stream: io.BufferedIOBase) -> None:
        request, inputs = wire.receive(stream)
        with warnings.catch_warnings(record=True) as caught:
            try:
                reply, outputs = self._perform(request, inputs)
            except CalibError as error:
                reply, outputs = {"error": str(error), "kind": type(error).__name__}, []
            except Exception as error:
                reply, outputs = {"error": f"{type(error).__name__}: {error}", "kind": None}, []
        ours = [str(each.message) for each in caught if issubclass(each.category, CalibWarning)]
        wire.send(stream, {**reply, "warnings": ours}, outputs)

    def _perform(
        self, request: wire.Header, inputs: list[np.ndarray]
    ) -> tuple[wire.Header, list[np.ndarray]]:
        match request["do"]:
            case "open":
                program = wire.decode_program(request["program"])
                runner = open_checked(_backend(request), program, request["threads"])
                self.runner = self._resources.enter_context(runner)
                return {}, []
            case "save":
                program = wire.decode_program(request["program"])
                save_checked(_backend(request), program, Path(request["path"]))
                return {}, []
            case "call":
                method = getattr(_backend(request), request["method"])
                result = method(wire.decode_program(request["program"]), **request["with"])
                return {"result": result}, []
            case "run":
                return {}, [np.asarray(output) for output in self.runner(inputs)]
            case "time":
                return {"seconds": self.runner.time(inputs, request["iterations"])}, []
            case "rest":
                return {"idle": wait_until_idle()}, []
        raise ValueError(f"unknown request {request['do']!r}")


def _backend(request: wire.Header) -> Backend:
    backend = pkgutil.resolve_name(request["backend"])(**request["options"])
    if hidden := [name for name in backend.unused_modules if name not in sys.modules]:
        backend.require()
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None fails an import.
        gc.disable()  # Imports make many objects and no garbage.
        try:
            import_module(backend.module)
        finally:
            gc.freeze()
            gc.enable()
            for name in hidden:
                del sys.modules[name]
    return backend
