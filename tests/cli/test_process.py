"""The command as a real process."""

import os
import pty
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest

import calib
from tests.cli.conftest import contents

CALIB = Path(sysconfig.get_path("scripts"), "calib")
CALIBRATE = [CALIB, "calibrate", "model.onnx", "-o", "model.calib"]
HEAVY = {"PIL", "jinja2", "matplotlib", "numpy", "onnx", "pandas", "rich", "scipy", "torch", "tvm"}


def test_version():
    assert subprocess.check_output([CALIB, "--version"], text=True).split()[-1] == calib.__version__


@pytest.mark.parametrize("command", [[], ["compare"], ["sweep"]])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "calib", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert result.stdout.startswith("Usage: calib")
    assert "click" in imported
    assert not imported & HEAVY


def test_a_terminal_gets_bars_while_a_pipe_gets_the_results(folder):
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*CALIBRATE, "--data", "x.npy"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONIOENCODING": "utf-8"},
    ) as process:
        os.close(terminal)
        drawn = b""
        with suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(screen, 4096):
                drawn += chunk
        os.close(screen)
        results = process.stdout.read().decode()
    assert process.returncode == 0
    assert "Reading data" in drawn.decode()
    assert "━" in drawn.decode()
    assert results == f"{calib.Calibration.load('model.calib')}\nWrote model.calib\n"


@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [(signal.SIGINT, 130, "Interrupted.\n"), (signal.SIGTERM, 143, "")],
)
def test_stopping_leaves_every_file_as_it_was(folder, stop, status, message):
    before = contents(folder)
    with subprocess.Popen(
        [*CALIBRATE, "--data", "random", "--limit", "1000000", "--batch-size", "1"],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore SIGINT, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while (line := process.stderr.readline()) != "Reading data\n":
            assert line
        process.send_signal(stop)
        assert process.stderr.read() == message
    assert process.returncode == status
    assert contents(folder) == before
