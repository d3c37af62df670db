"""A save of several files, stopped before each of its steps in turn."""

import errno
import itertools
import os
import signal
import sys
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import pytest

import calib
from calib.files import atomic_write
from tests.files.conftest import SAMPLES, dense
from tests.graphs import normal, parse, run

STEPS = {"os.rename", "os.symlink", "os.link", "os.remove", "os.rmdir", "shutil.copyfile"}


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise OSError(errno.ENOSPC, "No space left on device")


def stopped_at(step, stop, save):
    """Save in a child that stops before that step. False if there are fewer steps."""

    def child():
        steps = itertools.count()
        sys.addaudithook(lambda event, _: event in STEPS and next(steps) == step and stop())
        try:
            save()
        except calib.CalibError:
            os._exit(2)
        os._exit(0 if next(steps) > step else 100)

    process = get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, 2, 100, -signal.SIGKILL)
    return process.exitcode != 100


def outcomes(folder, stop, save, read):
    """What `read` finds after each step. The save is then repeated, and must mend all."""
    found = []
    for step in itertools.count():
        (folder / str(step)).mkdir()
        os.chdir(folder / str(step))
        save("old")
        if not stopped_at(step, stop, lambda: save("new")):
            break
        found.append(read())
        save("new")
        assert read() == "new"
        assert not any(path.is_symlink() for path in Path().iterdir())
    assert read() == "new"
    assert not list(Path().glob(".*"))
    return found


def save_pair(text):
    with atomic_write("m.xml") as scratch:
        scratch.write_text(text)
        scratch.with_suffix(".bin").write_text(text)


def read_pair():
    [text] = {Path(name).read_text() for name in ("m.xml", "m.bin")}
    return text


@pytest.mark.parametrize("stop", [kill, fail])
def test_a_pair_is_old_or_new(folder, stop):
    found = outcomes(folder, stop, save_pair, read_pair)
    assert set(found) == {"old", "new"}


@pytest.mark.parametrize("with_side_file", [False, True])
def test_a_large_model_never_meets_other_weights(folder, monkeypatch, with_side_file):
    monkeypatch.setattr("calib.graph.storage._INLINE_BYTES", 0)
    text = "(float[N, 64] x) => (float[N, 32] y) { h = MatMul(x, w)  y = Relu(h) }"
    protos = {"old": dense(), "new": parse(text, w=normal(64, 32, seed=1))}
    models = {name: calib.load_model(proto) for name, proto in protos.items()}
    expected = {name: run(proto, SAMPLES) for name, proto in protos.items()}

    def save(name):
        with atomic_write("m.onnx") as scratch:
            models[name].save(scratch)
            if with_side_file:
                scratch.with_name("m.onnx.cache").write_text(name)
        assert Path("m.onnx.data").stat().st_size == 64 * 32 * 4

    def read():
        got = run(onnx.load("m.onnx"), SAMPLES)
        [name] = [name for name in expected if np.allclose(got, expected[name], atol=1e-5)]
        assert not with_side_file or Path("m.onnx.cache").read_text() == name
        return name

    found = outcomes(folder, kill, save, read)
    assert [name for name, _ in itertools.groupby(found)] == ["old", "new"]


def test_a_disk_without_links_never_mixes_a_pair(folder, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    found = outcomes(folder, kill, save_pair, lambda: Path("m.xml").exists() and read_pair())
    assert [text for text, _ in itertools.groupby(found)] == ["old", False, "new"]
