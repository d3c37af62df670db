import json
import signal
import socket
import subprocess
import sys
import tempfile
from types import ModuleType

import numpy as np
import onnx
import pytest

import calib
from calib.refine import workspace
from calib.stats import batches, collect
from calib.sweeps import jobs
from calib.sweeps.identity import behaviour
from tests.graphs import normal, parse, run, small_resnet
from tests.sweeps.parts import Broken, essence

QUICK = {"refinements": "none", "timed": False}


@pytest.fixture
def evaluations(monkeypatch):
    """The calibrations that were evaluated, each with made-up figures."""
    seen = []

    def note(job, shelf, cores):
        seen.append(calib.Calibration.load(shelf.folder / job.calibration))
        return {"status": "measured"}

    monkeypatch.setattr(jobs.Evaluate, "run", note)
    return seen


@pytest.fixture
def measured_batches(monkeypatch):
    sizes, runs = [], batches.runs

    def counting(batch, *rest):
        sizes.append(batch.samples)
        return runs(batch, *rest)

    monkeypatch.setattr(batches, "runs", counting)
    return sizes


def test_a_trial_is_what_calibrate_and_compare_give(job, tmp_path, monkeypatch):
    model, pool, data = job
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    results = calib.sweep(*job, calibrators="average-max", refinements=["none", "fast"])
    for record, refine in zip(results, ["none", "fast"], strict=True):
        calibration = calib.calibrate(model, pool, calibrator="average-max", refine=refine)
        report = calib.compare(
            model, calibration, data, backends="onnxruntime", precisions="int8", iterations=1
        )
        [row] = report.rows
        assert (record["accuracy"], record["sqnr_db"]) == (row.accuracy, row.sqnr_db)
        assert record["reference_accuracy"] == report.setup.reference_accuracy
        assert (record["refine"], record["samples"], record["scheme"]) == (refine, 40, row.scheme)
        assert (record["host"], record["cpu"]) == (socket.gethostname(), report.setup.cpu)
        assert record["versions"] == report.setup.versions
        assert record["fps"] > 0
    asked = [(record["formats"], record["min_sqnr_db"]) for record in results]
    assert asked == [("textbook", None), ("auto", 18)]
    assert not list(tmp_path.glob("calib-sweep-*"))


def test_each_of_the_formats_is_what_calibrate_gives(job, evaluations, measured_batches):
    model, pool, _ = job
    formats = ["auto", "w8", {"*": "w8", "Gemm": "float"}]
    results = calib.sweep(*job, formats=formats, min_sqnr_db=12, **QUICK)
    assert sum(measured_batches) == len(pool)
    assert [(each["formats"], each["min_sqnr_db"]) for each in results] == [
        (name, 12) for name in ("auto", "w8", '{"*": "w8", "Gemm": "float"}')
    ]
    found = {each.goal: each for each in evaluations}
    for each in formats:
        wanted = calib.calibrate(model, pool, refine="none", formats=each, min_sqnr_db=12)
        trial = found[wanted.goal]
        assert (trial.ranges, trial.sqnr_db) == (wanted.ranges, wanted.sqnr_db)
        assert trial.plan(model, "tvm").formats == wanted.plan(model, "tvm").formats


def test_formats_share_the_statistics_of_depthwise_scales(evaluations, measured_batches):
    text = """(float[N, 4, 6, 6] x) => (float[N, 4, 4, 4] y) {
        wide = Conv(x, w)  y = Conv<group = 4>(wide, d)
    }"""
    loudness = np.float32([1, 10, 100, 1000])[:, None, None, None]
    model = parse(text, w=normal(4, 4, 1, 1) * loudness, d=normal(4, 1, 3, 3) / loudness)
    x = normal(32, 4, 6, 6)
    calib.sweep(model, x, x, formats=["auto", "w8a8"], calibrators=["mse", "min-max"], **QUICK)
    assert (sum(measured_batches), len(evaluations)) == (len(x), 4)
    assert all(each.adjustments.rescalings for each in evaluations)
    wanted = calib.calibrate(model, x, refine="none", formats="auto")
    assert wanted.ranges in [each.ranges for each in evaluations]


def test_a_trial_runs_again_with_other_formats_or_another_floor(job, tmp_path, evaluations):
    first, reordered = {"*": "w8", "Gemm": "float"}, {"Gemm": "float", "*": "w8"}
    counts = []
    for formats, floor in [(first, 5), (first, 5), (reordered, 5), (first, 6)]:
        calib.sweep(*job, formats=formats, min_sqnr_db=floor, samples=1, store=tmp_path, **QUICK)
        counts.append(len(evaluations))
    assert counts == [1, 1, 2, 3]


def test_each_batch_is_measured_once(job, evaluations, measured_batches):
    results = calib.sweep(*job, calibrators=["min-max", "mse"], samples=[8, 20, 32], **QUICK)
    assert sorted(measured_batches) == [4, 8, 8, 8, 8]
    assert [(each["samples"], each["calibrator"]) for each in results] == [
        (count, name) for count in (8, 20, 32) for name in ("min-max", "mse")
    ]
    assert sorted(each.samples for each in evaluations) == [8, 8, 20, 20, 32, 32]


def test_calibrators_share_the_statistics_of_a_rescaled_model(job, evaluations, monkeypatch):
    passes = []
    monkeypatch.setattr(workspace, "collect", lambda *a: passes.append(a) or collect.collect(*a))
    calib.sweep(*job, calibrators=["min-max", "mse"], refinements=["fast", "best"])
    assert (len(passes), len(evaluations)) == (1, 4)
    assert all(each.adjustments.rescalings for each in evaluations)


def test_a_seed_draws_the_documented_samples(job, evaluations):
    model, pool, _ = job
    calib.sweep(*job, calibrators="average-max", samples=12, seeds=[3, 4], **QUICK)
    for seed, found in zip([3, 4], evaluations, strict=True):
        drawn = pool[np.random.default_rng(seed).permutation(len(pool))[:12]]
        wanted = calib.calibrate(model, drawn, calibrator="average-max", refine="none")
        assert found.ranges == wanted.ranges
    assert evaluations[0].ranges != evaluations[1].ranges


def test_sequences_of_their_own_lengths_stay_whole(evaluations):
    text = "(float[N, T, 4] x) => (float[N, T, 3] y) { y = MatMul(x, w) }"
    batches = [normal(2, length, 4, seed=length) for length in range(1, 6)]
    calib.sweep(parse(text, w=normal(4, 3)), batches, batches, samples=[5], **QUICK)
    assert [len(each.statistics["x"].batch_lows) for each in evaluations] == [3]


def test_failures_are_rows_with_reasons(job):
    results = calib.sweep(
        *job,
        calibrators=[Broken(), "min-max"],
        backends="tensorrt",
        schemes=["asymmetric", "symmetric"],
        **QUICK,
    )
    reasons = [record["reason"] for record in results]
    assert reasons[:2] == ["ZeroDivisionError: no range today"] * 2
    assert "cannot run the scheme" in reasons[2]
    assert [each["sqnr_db"] is None for each in results] == [True, True, True, False]
    assert {record["host"] for record in results} == {socket.gethostname()}
    assert results.exit_status == 3
    assert "2 failed: ZeroDivisionError" in str(results)


def test_only_new_failed_or_damaged_trials_run_again(job, tmp_path, evaluations):
    model, pool, data = job
    options = {"store": tmp_path / "trials", **QUICK}
    first = calib.sweep(*job, calibrators=["min-max", "mse"], **options)
    assert calib.sweep(*job, calibrators=["min-max", "mse"], **options) == first
    assert len(evaluations) == 2
    calib.sweep(*job, calibrators=["entropy", "mse"], **options)
    assert len(evaluations) == 3
    calib.sweep(model, pool * 2, data, calibrators="mse", **options)
    assert len(evaluations) == 4

    assert len(calib.SweepResults.load(tmp_path / "trials")) == 4
    for number, path in enumerate((tmp_path / "trials").iterdir()):
        text = path.read_text()
        path.write_text(text[:40] if number % 2 else text.replace("measured", "failed"))
    assert calib.sweep(*job, calibrators=["min-max", "mse"], **options) == first
    assert len(evaluations) == 6


KILLED = """
import sys, calib, numpy
from tests.sweeps.parts import Fatal
x = numpy.load(sys.argv[1] + "/x.npy")
calib.sweep(
    sys.argv[1] + "/m.onnx", x, x, calibrators=["mse", Fatal(sys.argv[1] + "/marker")],
    refinements="none", timed=False, store=sys.argv[1] + "/trials",
).save(sys.argv[1] + "/results.json")
"""


@pytest.mark.slow
def test_a_killed_sweep_resumes(job, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    onnx.save(small_resnet(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", job[1][:8])
    command = [sys.executable, "-c", KILLED, tmp_path]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    [kept] = (tmp_path / "trials").iterdir()
    written = kept.stat().st_mtime_ns
    subprocess.run(command, check=True)
    assert kept.stat().st_mtime_ns == written
    trials = json.loads((tmp_path / "results.json").read_text())["trials"]
    assert [trial["status"] for trial in trials] == ["measured"] * 2


@pytest.mark.slow
def test_models_may_bring_their_own_data_and_be_torch_modules(job):
    import torch

    x = normal(8, 5)
    models = {"resnet": job[0], "dense": (torch.nn.Linear(5, 3), x, x)}
    results = calib.sweep(models, *job[1:], **QUICK)
    assert [(each["model"], each["samples"]) for each in results] == [("resnet", 40), ("dense", 8)]
    assert all(each["sqnr_db"] > 20 for each in results)
    assert essence(results)[0] == essence(calib.sweep(*job, **QUICK))[0]


def test_a_relax_module_and_its_weights_are_one_model():
    pytest.importorskip("tvm.tirx")
    from tests.graph.relax.modules import module_of, op

    module, x = module_of(lambda emit, x, w: op.matmul(x, w), x=("n", 5), w=(5, 3)), normal(8, 5)
    [record] = calib.sweep((module, {"w": normal(5, 3)}), x, x, **QUICK)
    assert (record["model"], record["status"]) == ("Relax module", "measured")
    assert record["sqnr_db"] > 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrators": ["mse", "mse"]}, "'mse' twice"),
        ({"calibrators": []}, "calibrators is empty"),
        ({"calibrators": ["guess"]}, "unknown calibrator"),
        ({"samples": [0]}, "each of samples"),
        ({"samples": [8, 41]}, "has only 40"),
        ({"seeds": [-1]}, "each of seeds"),
        ({"seeds": range(10**12)}, "more than 100,000 seeds"),
        ({"target": "avx3"}, "unknown target"),
        ({"schemes": "even"}, "unknown scheme"),
        ({"refinements": ["most"]}, "unknown refine"),
        ({"formats": ["w8", "w3"]}, "unknown format 'w3'; choose from auto"),
        ({"min_sqnr_db": "high"}, "min_sqnr_db must be"),
        ({"backends": ["tvm", "tvm"]}, "two backends"),
        ({"executor": "tcp://127.0.0.1:1"}, "scheduler=ADDRESS"),
        ({"jobs": 2}, "needs an executor"),
        ({"store": __file__}, "it is a file"),
    ],
)
def test_bad_settings_are_refused_before_any_trial(job, options, message):
    with pytest.raises(calib.CalibError, match=message):
        calib.sweep(*job, **options)


class Wasteful(calib.Calibrator):
    def range(self, statistics):
        return -1000.0, 1000.0


def test_each_trial_is_held_to_the_default_gate(job):
    results = calib.sweep(*job, calibrators=["min-max", Wasteful()], use_labels=False, **QUICK)
    assert [(each["passed"], each["accuracy"]) for each in results] == [(True, None), (False, None)]
    assert "1 missed the gate, the first because" in str(results)


def test_one_iterator_cannot_serve_twice(job):
    once = iter([job[1]])
    with pytest.raises(calib.DataError, match="only once"):
        calib.sweep(job[0], once, once)


def test_numpy_integers_are_stored_as_numbers(job, tmp_path):
    counts = dict.fromkeys(["threads", "batch_size", "samples", "seeds", "limit"], np.int64(2))
    [record] = calib.sweep(*job, **counts, timeout=np.float32(99), store=tmp_path, **QUICK)
    assert (record["status"], record["threads"], record["batch_size"]) == ("measured", 2, 2)
    assert calib.sweep(*job, **dict.fromkeys(counts, 2), store=tmp_path, **QUICK).records == [
        record
    ]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
def test_models_that_differ_only_in_their_outputs_are_told_apart(tmp_path):
    text = "(float[N, 4] x) => (float[N, 3] {}) {{ y = MatMul(x, w)  z = Neg(y) }}"
    models, x = {name: parse(text.format(name), w=(4, 3)) for name in "yz"}, normal(8, 4)
    data = calib.as_loader(x, labels=run(models["y"], x)[0].argmax(axis=1))
    together = calib.sweep(models, x, data, **QUICK)
    in_turn = [
        calib.sweep(model, x, data, store=tmp_path, **QUICK).records[0] for model in models.values()
    ]
    assert [each["reference_accuracy"] for each in (*together, *in_turn)] == [1, 0, 1, 0]


EDITED = """
import calib, numpy
SHARE = 0.5
def shrunk(value):
    return value * SHARE
class Mine(calib.Calibrator):
    def __init__(self):
        self.table = numpy.arange(2000) == 1000
    def range(self, statistics):
        return shrunk(statistics.low), statistics.high
def top(k):
    return lambda outputs, labels: k + 1
options = {"calibrators": Mine(), "metric": top(3)}
"""


@pytest.mark.parametrize(
    "edit",
    [("0.5", "0.6"), ("* SHARE", "/ SHARE"), (".high", ".low"), ("1000", "999"), ("3", "5")],
    ids=["constant", "function", "method", "long array", "closure"],
)
def test_a_trial_runs_again_once_its_code_is_edited(job, tmp_path, evaluations, monkeypatch, edit):
    monkeypatch.setattr(jobs.Calibrate, "run", lambda *arguments: b"")
    monkeypatch.setattr(calib.Calibration, "load", lambda path: None)
    counts = []
    for script in (EDITED, "\n" + EDITED, EDITED.replace(*edit)):
        exec(script, names := {"__name__": "script"})
        calib.sweep(*job, **names["options"], samples=1, store=tmp_path, **QUICK)
        counts.append(len(evaluations))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("call", ["helpers.scaled(k)", "scaled(k)"])
def test_an_edit_to_another_module_of_the_user_changes_the_code(call, monkeypatch):
    digests = []
    for factor in (2, 2, 3):
        monkeypatch.setitem(sys.modules, "helpers", helpers := ModuleType("helpers"))
        exec(f"def scaled(k): return {factor} * k", vars(helpers))
        exec(f"import helpers; from helpers import scaled; metric = lambda k: {call}", names := {})
        digests.append(behaviour(names["metric"]))
    assert digests[0] == digests[1] != digests[2]


def test_a_trial_runs_again_once_its_backend_is_upgraded(job, tmp_path, evaluations, monkeypatch):
    for version in ("1", "1", "2"):
        versions = {"onnxruntime": version}
        monkeypatch.setattr(type(calib.backend("onnxruntime")), "versions", lambda _, v=versions: v)
        calib.sweep(*job, samples=1, store=tmp_path, **QUICK)
    assert len(evaluations) == 2
