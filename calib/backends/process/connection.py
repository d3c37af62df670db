"""The parent's end of a child process: starting it, asking it, and ending it."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import numpy as np

from calib.backends.process import wire
from calib.backends.process.launch import child_command, foreign_environment
from calib.errors import BackendError, BackendUnavailableError, CalibWarning, OptionError

_ERRORS = {kind.__name__: kind for kind in (BackendUnavailableError, OptionError)}
_EXIT_SECONDS = 2.0
_LOG_TAIL_BYTES = 2000


class Connection:
    """A child in this Python, or in `interpreter`. `timeout` bounds each request in seconds."""

    def __init__(self, interpreter: str | None, timeout: float | None) -> None:
        self.timeout = timeout
        self._closed = False
        self._resources = ExitStack()
        try:
            self._start(interpreter)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def _start(self, interpreter: str | None) -> None:
        keep = self._resources.enter_context
        self._log = keep(tempfile.TemporaryFile())  # noqa: SIM115 (closed by the exit stack)
        self._channel, theirs = socket.socketpair()
        keep(self._channel)
        with theirs:
            descriptor = theirs.fileno()
            self._process = keep(
                subprocess.Popen(
                    child_command(interpreter, descriptor),
                    env=None if interpreter is None else foreign_environment(),
                    stdin=subprocess.PIPE,  # Never written to: the child watches it close.
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[descriptor],
                    start_new_session=True,  # Ctrl-C is for the parent, which then cleans up.
                )
            )
        self._resources.callback(self._stop)
        self._stream = self._channel.makefile("rwb")

    def _stop(self) -> None:
        """Hang up, give the child a moment to tidy up, and end whatever is left of its group."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        with suppress(OSError):
            self._stream.close()
        try:
            self._wait_for_exit()
        finally:
            self._kill()

    def _wait_for_exit(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def request(
        self, activity: str, request: wire.Header, inputs: Sequence[np.ndarray] = ()
    ) -> tuple[wire.Header, list[np.ndarray]]:
        if self._closed:
            raise BackendError("the backend's process has ended")
        try:
            self._channel.settimeout(self.timeout)
            wire.send(self._stream, request, inputs)
            reply, outputs = wire.receive(self._stream)
        except BaseException as error:
            # Half a message may be under way, so the child is of no further use.
            reason = self._diagnose(error, activity)
            self._kill()
            self.close()
            if reason is None:
                raise
            raise BackendError(reason) from None
        for message in reply["warnings"]:
            warnings.warn(message, CalibWarning, stacklevel=4)
        if "error" in reply:
            raise _ERRORS.get(reply["kind"], BackendError)(reply["error"])
        return reply, outputs

    def _diagnose(self, error: BaseException, activity: str) -> str | None:
        """What became of the child, or `None` if the error is not the child's doing."""
        if isinstance(error, TimeoutError):
            return f"timed out after {self.timeout:g} s while {activity}; is the timeout too short?"
        if not isinstance(error, EOFError | ConnectionError):
            return None
        self._wait_for_exit()
        reason = f"the process {_describe_exit(self._process.returncode)} while {activity}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"{reason}; its last output: {lines[-1].strip()}" if lines else reason


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for want of memory," if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
