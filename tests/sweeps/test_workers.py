"""The same sweep in this thread, on executors, and on a real Dask cluster."""

import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import pytest

import calib
from calib.comparison.bench import Bench
from calib.sweeps import dispatch
from calib.sweeps.cores import Cores
from tests.sweeps.parts import Fatal, essence, wait_for

GRID = {"samples": [12, 40], "refinements": ["none", "fast"], "timed": False}


@pytest.mark.slow
def test_processes_give_what_this_thread_gives(job):
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        spread = calib.sweep(*job, **GRID, executor=executor)
        [unsent] = calib.sweep(*job, metric=lambda outputs, labels: 1, executor=executor)
    assert spread.exit_status == 0
    assert essence(spread) == essence(calib.sweep(*job, **GRID))
    assert "pickle" in unsent["reason"] or "local object" in unsent["reason"]


@pytest.mark.slow
def test_a_broken_pool_ends_the_sweep_and_loses_nothing(job, tmp_path):
    options = {"calibrators": ["mse", Fatal(tmp_path / "marker")], "store": tmp_path / "trials"}
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as executor,
        pytest.raises(calib.BackendError, match="lost its workers"),
    ):
        calib.sweep(*job, **options, timed=False, executor=executor, jobs=1)
    assert len(calib.SweepResults.load(tmp_path / "trials")) == 1


def test_nothing_else_runs_while_a_trial_is_timed(job, monkeypatch, tmp_path):
    # Other tests' sweeps must not queue for the cores while the barrier holds a share of them.
    monkeypatch.setattr("calib.sweeps.cores._FOLDER", str(tmp_path))
    others, time, evaluate = [], Bench.time, Bench.evaluate
    busy, together = set(), threading.Barrier(2, timeout=60)

    def evaluating(*arguments):
        busy.add(threading.get_ident())
        together.wait()  # Untimed work does overlap.
        result = evaluate(*arguments)
        busy.remove(threading.get_ident())
        return result

    def timing(*arguments):
        others.append(len(busy))
        busy.add(threading.get_ident())
        time(*arguments)
        busy.remove(threading.get_ident())

    monkeypatch.setattr(Bench, "evaluate", evaluating)
    monkeypatch.setattr(Bench, "time", timing)
    with ThreadPoolExecutor(2) as executor:
        results = calib.sweep(*job, schemes=["symmetric", "asymmetric"], executor=executor, jobs=2)
    assert others == [0, 0]
    assert all(record["fps"] for record in results)


def test_all_cores_are_given_only_once_another_process_lets_go():
    code = "from calib.sweeps.cores import Cores\nwith Cores(): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as other:
        other.stdout.readline()
        killed = threading.Event()
        threading.Timer(0.3, lambda: (killed.set(), other.kill())).start()
        with Cores() as cores, cores.alone():
            assert killed.is_set()


@contextmanager
def running(*arguments, **environment):
    command = [sys.executable, "-m", "distributed.cli." + arguments[0], *map(str, arguments[1:])]
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    with subprocess.Popen([*command, *local], env=os.environ | environment) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def cluster(tmp_path, request):
    """Two workers with disks of their own, so that all they need must be sent to them."""
    from distributed import Client

    file, disks = (
        tmp_path / "scheduler.json",
        [tmp_path / name for name in getattr(request, "param", "ab")],
    )
    with ExitStack() as stack:
        scheduler = stack.enter_context(
            running("dask_scheduler", "--port", 0, "--scheduler-file", file)
        )
        wait_for(lambda: file.exists() and file.read_text().strip().endswith("}"))
        address, workers = json.loads(file.read_text())["address"], []
        for disk in disks:
            disk.mkdir()
            environment = {"TMPDIR": str(disk), "PYTHONPATH": str(Path(__file__).parents[2])}
            arguments = ("dask_worker", address, "--nthreads", 1, "--no-nanny")
            workers.append(stack.enter_context(running(*arguments, **environment)))
        with Client(address) as client:
            client.wait_for_workers(len(disks), timeout=60)
        yield SimpleNamespace(address=address, scheduler=scheduler, workers=workers, disks=disks)


@pytest.mark.slow
def test_a_cluster_gives_the_local_results(job, cluster, monkeypatch):
    monkeypatch.setattr(dispatch, "_DELIVERY_BYTES", 1000)
    grid = GRID | {"calibrators": ["average-max", "entropy"], "samples": 40, "timed": True}
    spread = calib.sweep(*job, **grid, scheduler=cluster.address)
    assert spread.exit_status == 0
    assert essence(spread) == essence(calib.sweep(*job, **grid | {"timed": False}))
    assert {record["host"] for record in spread} == {socket.gethostname()}
    assert {record["worker"] for record in spread} == {each.pid for each in cluster.workers}
    assert all(record["fps"] for record in spread)
    assert not [path for disk in cluster.disks for path in disk.glob("calib-sweep-*")]


@pytest.mark.slow
def test_a_killed_worker_changes_nothing(job, cluster, tmp_path):
    grid = GRID | {"calibrators": ["mse", Fatal(tmp_path / "marker")]}
    spread = calib.sweep(*job, **grid, scheduler=cluster.address)
    dead = [worker.pid for worker in cluster.workers if worker.poll() is not None]
    assert dead == [int((tmp_path / "marker").read_text())]
    assert spread.exit_status == 0
    assert essence(spread) == essence(calib.sweep(*job, **grid))


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["a"], ids=["one worker"], indirect=True)
def test_a_lost_scheduler_ends_the_sweep(job, cluster, monkeypatch):
    monkeypatch.setattr("calib.sweeps.store.Store.add", lambda *arguments: cluster.scheduler.kill())
    with pytest.raises(calib.BackendError, match="lost its workers"):
        calib.sweep(*job, **GRID, seeds=[0, 1], scheduler=cluster.address)


def test_a_scheduler_that_is_not_there_is_named(job, monkeypatch):
    monkeypatch.setattr("calib.sweeps.workers._CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(calib.BackendError, match=f"no Dask scheduler answers at {address}"):
            calib.sweep(*job, scheduler=address)


def test_a_scheduler_without_workers_is_named(job, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr("calib.sweeps.workers._FIRST_WORKER_SECONDS", 0.2)
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, **local) as empty,
        pytest.raises(calib.BackendError, match="has no workers"),
    ):
        calib.sweep(*job, scheduler=empty.scheduler_address)
