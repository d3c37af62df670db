"""Real engines and the real progress monitor, from TensorRT-RTX, which builds without a GPU."""

import gc
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import calib
import calib.tensorrt
from calib import progress
from calib.backends.tensorrt.callbacks import Callbacks
from calib.backends.tensorrt.monitor import monitoring
from tests.graphs import normal, parse

pytestmark = pytest.mark.usefixtures("rtx")


@pytest.fixture
def tasks(monkeypatch):
    """The progress tasks that were started and that are open, and a hook for each start."""
    seen = SimpleNamespace(started=[], open=[], on_start=lambda: None)
    real = progress.task

    @contextmanager
    def task(description, total=None):
        with real(description, total) as started:
            seen.on_start()
            seen.started.append(started)
            seen.open.append(started)
            try:
                yield started
            finally:
                seen.open.remove(started)

    monkeypatch.setattr(progress, "task", task)
    return seen


@pytest.mark.parametrize(
    "options", [{}, {"fp16": True}, {"precision": "fp16"}, {"precision": "fp32"}], ids=str
)
def test_it_builds_our_exports(rtx, resnet, tmp_path, tasks, options):
    plan = calib.tensorrt.build_engine(resnet[0], resnet[2], tmp_path / "engine", **options)
    assert (tmp_path / "engine").read_bytes() == plan
    assert len(plan) > 1000
    assert any(task.total and task.done for task in tasks.started)
    assert tasks.open == []


def test_the_parser_says_what_it_cannot_read():
    model = parse(
        "(float[2, 2] x) => (float y) { a = MatMul(x, w)\n y = Det(a) }",
        w=(2, 2),
    )
    with pytest.raises(calib.BackendError, match=r"(?s)cannot parse.*Det"):
        calib.tensorrt.build_engine(model, calib.calibrate(model, [normal(2, 2)]))


def test_it_has_no_calibrators(resnet):
    with pytest.raises(calib.BackendUnavailableError, match="no INT8 calibrators"):
        calib.tensorrt.build_engine(resnet[0], resnet[2], route="calibrator")


def test_ctrl_c_cancels_the_build(rtx, resnet, tmp_path, tasks, monkeypatch, capfd):
    plans, real = [], rtx.Builder.build_serialized_network

    def interrupt_once():
        tasks.on_start = lambda: None
        signal.raise_signal(signal.SIGINT)

    def build(*arguments):
        tasks.on_start = interrupt_once
        plans.append(real(*arguments))
        return plans[-1]

    monkeypatch.setattr(rtx.Builder, "build_serialized_network", build)
    with pytest.raises(KeyboardInterrupt):
        calib.tensorrt.build_engine(resnet[0], resnet[2], tmp_path / "engine")
    assert plans == [None]
    assert tasks.open == []
    assert list(tmp_path.iterdir()) == []
    assert "Exception caught" not in capfd.readouterr().err


def test_phases_may_end_early_come_again_and_use_threads(rtx, tasks):
    callbacks = Callbacks()

    def work(number):
        monitor.phase_start("tactics", "build", 10)
        assert monitor.step_complete("tactics", 3)
        monitor.phase_finish("tactics")
        return monitor.step_complete("build", number)

    with monitoring(rtx, callbacks) as monitor, ThreadPoolExecutor(4) as pool:
        monitor.phase_start("build", None, 100)
        assert all(pool.map(work, reversed(range(60))))
        monitor.phase_finish("never started")
        assert [(task.description, task.done) for task in tasks.open] == [("build", 60)]
    callbacks.check()
    assert (len(tasks.started), tasks.open) == (61, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "efficientnet-lite0", "vit-b16", "distilbert"]
)
def test_it_builds_the_reference_models(name):
    from benchmarks.reference import REFERENCES

    reference = REFERENCES[name]
    path = reference.onnx(Path.home() / ".cache" / "calib" / "benchmarks")
    random = np.random.default_rng(0)
    batches = [
        {key: random.permuted(x) for key, x in reference.timed_inputs.items()} for _ in range(2)
    ]
    model = calib.load_model(path)
    plan = calib.tensorrt.build_engine(model, calib.calibrate(model, batches, refine="none"))
    assert len(plan) > path.stat().st_size / 5  # It holds about a byte per weight, or more.
    del model
    gc.collect()
