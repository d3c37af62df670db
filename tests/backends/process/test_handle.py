import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from calib.backends.process import ChildRunner
from calib.errors import BackendError, BackendUnavailableError, CalibWarning, DataError
from calib.interface.base import Program
from calib.interface.lookup import backend
from calib.signature import ShapeRange, TensorSpec
from tests.backends.process.faulty import Faulty

X = np.array([[1, -2, 3]], np.float32)


def doubling(folder):
    text = """<ir_version: 9, opset_import: ["": 17]>
        double (float[N, 3] x) => (float[N, 3] y) { y = Add(x, x) }"""
    onnx.save(onnx.parser.parse_model(text), folder / "double.onnx")
    inputs = (TensorSpec("x", np.dtype("float32"), ("N", 3)),)
    return Program(folder / "double.onnx", "int8", inputs, {"x": ShapeRange(*[(1, 3)] * 3)})


@pytest.fixture
def program(tmp_path):
    return doubling(tmp_path)


def assert_gone(runner):
    with pytest.raises(ProcessLookupError):
        os.kill(runner.pid, 0)


def test_runs_and_times_in_another_process(program, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit('the working folder was imported from')")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)
    with ChildRunner(backend("onnxruntime"), program, threads=1) as runner:
        assert runner.pid != os.getpid()
        assert runner({"x": X})[0].tolist() == [[2, -4, 6]]
        large = np.ones((1_000_000, 3), np.float32)
        np.testing.assert_array_equal(runner([large])[0], 2 * large)
        assert len(runner.time([X], 7)) == 7
        with pytest.raises(DataError, match="'x'"):
            runner([X.T])
    assert_gone(runner)
    with pytest.raises(BackendError, match="has ended"):
        runner([X])


def test_printing_is_harmless_and_warnings_arrive(program, capfd):
    with ChildRunner(Faulty("chatter"), program) as runner:  # noqa: SIM117
        with pytest.warns(CalibWarning, match="mind the gap"):
            assert runner([X])[0].tolist() == [[2, -4, 6]]
    assert capfd.readouterr() == ("", "")


def test_a_crash_names_the_signal_and_the_last_output(program):
    runner = ChildRunner(Faulty("crash"), program)
    with pytest.raises(BackendError, match=r"signal 11 .* while running the model.*last words"):
        runner([X])
    assert_gone(runner)


def test_a_hang_ends_at_the_timeout(program):
    runner = ChildRunner(Faulty("hang"), program)
    runner.timeout = 0.2
    with pytest.raises(BackendError, match=r"timed out after 0\.2 s while running"):
        runner([X])
    assert_gone(runner)


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("complain", BackendError, r"RuntimeError: no kernel for \[red\]Conv"),
        ("no_device", BackendUnavailableError, "^there is no device$"),
    ],
)
def test_errors_keep_their_meaning(program, fault, kind, message):
    with pytest.raises(kind, match=message):
        ChildRunner(Faulty(fault, when="open"), program)


def test_a_backend_that_cannot_be_imported_is_explained(program):
    class Local(Faulty):
        pass

    with pytest.raises(BackendError, match="cannot import Local"):
        ChildRunner(Local("harmless"), program)


def test_waits_for_spinning_threads(program, tmp_path, monkeypatch):
    monkeypatch.setenv("SPIN_MARKER", str(tmp_path / "done"))
    with ChildRunner(Faulty("spin"), program) as runner:
        runner([X])
        assert runner.wait_until_idle()
        assert (tmp_path / "done").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a child ends after its request")
def test_a_stuck_child_dies_with_its_parent(tmp_path):
    script = """
from tests.backends.process.test_handle import *
runner = ChildRunner(Faulty("hang"), doubling(Path(sys.argv[1])))
print(runner.pid, flush=True)
runner([X])
"""
    marker = tmp_path / "stuck"
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "HANG_MARKER": str(marker)},
        stdout=subprocess.PIPE,
    ) as parent:
        child = int(parent.stdout.readline())
        assert eventually(marker.exists)
        assert is_running(child)
        parent.kill()
    assert eventually(lambda: not is_running(child))


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition):
    for _ in range(400):
        if condition():
            return True
        time.sleep(0.05)
    return False
