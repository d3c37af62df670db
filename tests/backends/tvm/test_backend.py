"""Opening, running and saving a model, and telling which TVM is installed."""

import subprocess
import sys
from importlib import metadata, util
from importlib.machinery import ModuleSpec

import numpy as np
import pytest
import tvm
from tvm import relax

from calib.backends.tvm import TvmBackend, compiler
from calib.backends.tvm.cpu import NAMES, find_cpu
from calib.errors import BackendError, BackendUnavailableError


def classifier(g):
    x = g.grid(g.input(4, 6, name="input:0", free_batch=True))
    return g.linear(g.grid(g.linear(x, 6, 9)), 9, 3)


def test_two_builds_serve_every_batch(quantized, monkeypatch):
    compiled, compile_model = [], compiler.compile_model

    def counting(model, coverage, cpu):
        compiled.append(coverage.free)
        return compile_model(model, coverage, cpu)

    monkeypatch.setattr(compiler, "compile_model", counting)
    with TvmBackend().open(quantized.program(classifier(quantized)), threads=2) as run:
        assert compiled == [()]
        batches = [quantized.normal(size, 6) for size in (4, 1, 4, 19)]
        outputs = [run([batch]) for batch in batches]
    assert compiled == [(), ("batch",)]
    for batch, output in zip(batches, outputs, strict=True):
        quantized.assert_close(output, quantized.expected({"input:0": batch}))


def test_several_inputs_and_outputs_with_awkward_names(floating):
    g = floating
    a, b = g.input(2, 3, name="a: b"), g.input(name="a.b", values=np.int64([2, 0]))
    g.input(1, name="unused")
    g.check(g("Gather", a, b, axis=1), a, g("Shape", a), g("Reshape", a, [-1]))


def test_external_data_and_the_portable_target(quantized):
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 40}
    quantized.check(classifier(quantized), target="portable", **options)


def test_each_runner_keeps_its_own_thread_count(floating):
    program = floating.program(floating("Relu", floating.input(3)))
    with TvmBackend().open(program, 1) as one, TvmBackend().open(program, 2) as two:
        for run, threads in ((one, 1), (two, 2), (one, 1)):
            run([floating.normal(3)])
            assert tvm.runtime.num_threads() == threads
    with pytest.raises(BackendError, match="closed"):
        one([floating.normal(3)])


def test_a_saved_library_runs_on_the_plain_vm(quantized, tmp_path):
    path = tmp_path / "a model.so"
    TvmBackend().save(quantized.program(classifier(quantized)), tmp_path / "partial.tmp")
    (tmp_path / "partial.tmp").rename(path)
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())
    outputs = vm["main"](tvm.runtime.tensor(quantized.feeds["input:0"]))
    quantized.assert_close([output.numpy() for output in outputs], quantized.expected())


def test_the_module_tells_the_scales_it_was_built_with(quantized):
    g = quantized
    x = g.grid(g.input(2, 6), scale=0.25, zero_point=7)
    hidden = g.linear(x, 6, 9)
    module = TvmBackend().relax_module(g.program(g.grid(hidden, scale=0.5, zero_point=128)))
    grids = {name: tuple(grid) for name, grid in module.attrs["calib.grids"].items()}
    assert grids == {"x": (0.25, 7), hidden: (0.5, 128)}


def test_a_target_that_this_cpu_lacks_is_refused(floating, monkeypatch):
    monkeypatch.setattr(type(find_cpu(None)), "runs_here", False)
    program = floating.program(floating("Relu", floating.input(3)), target=NAMES[0])
    with pytest.raises(BackendUnavailableError, match=NAMES[0]):
        TvmBackend().open(program, threads=1)


@pytest.mark.parametrize(("folder", "message"), [("relay", "relay backend"), ("relax", "older")])
def test_an_earlier_tvm_is_recognised(tmp_path, monkeypatch, folder, message):
    (tmp_path / folder).mkdir()
    spec = ModuleSpec("tvm", None)
    spec.submodule_search_locations = [str(tmp_path)]
    monkeypatch.setattr(util, "find_spec", lambda name: spec)
    with pytest.raises(BackendUnavailableError, match=message):
        TvmBackend().require()


def test_a_crashing_ffi_is_recognised(monkeypatch):
    versions = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.15.post2"}
    monkeypatch.setattr(metadata, "version", versions.get)
    with pytest.raises(BackendUnavailableError, match=r"apache-tvm-ffi==0\.1\.14\.post1"):
        TvmBackend().require()


def test_checking_the_backend_does_not_import_tvm():
    code = "import sys, calib.backends.tvm as m; m.TvmBackend().require(); print(*sys.modules)"
    assert "tvm" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
