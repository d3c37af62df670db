"""Libraries that are saved or cached, and all that can go wrong with them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from calib.backends.process import ChildRunner
from calib.backends.tvm import TvmBackend, cache, library
from calib.backends.tvm.cpu import Cpu, find_cpu
from calib.errors import BackendError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CALIB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tvm"


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_calls = [], library.compile_calls

    def counting(*arguments, **options):
        seen.append(arguments)
        return compile_calls(*arguments, **options)

    monkeypatch.setattr(library, "compile_calls", counting)
    return seen


def layer(g):
    return g.linear(g.grid(g.input(4, 6)), 6, 3)


def test_only_a_change_is_compiled_again(quantized, folder, compilations):
    y = layer(quantized)
    quantized.check(y)
    quantized.check(y)
    assert len(compilations) == 1
    quantized.check(quantized.linear(quantized.grid(y), 3, 3))
    assert len(compilations) == len(list(folder.iterdir())) == 2


def test_a_child_runs_a_cached_model_without_the_compiler_or_torch(quantized, folder):
    y = layer(quantized)
    quantized.check(y)
    with ChildRunner(TvmBackend(), quantized.program(y)) as run:
        quantized.assert_close(run(quantized.feeds), quantized.expected())
        loaded = Path(f"/proc/{run.pid}/maps").read_text()
    assert str(folder) in loaded
    assert "libtorch" not in loaded
    assert "onnx_cpp2py_export" not in loaded


def test_a_damaged_library_is_replaced(quantized, folder, compilations):
    y = layer(quantized)
    quantized.check(y)
    [path] = folder.iterdir()
    half = path.read_bytes()[: path.stat().st_size // 2]
    path.unlink()  # The process still has it mapped.
    path.write_bytes(half)
    quantized.check(y)
    assert len(compilations) == 2
    assert half not in [each.read_bytes() for each in folder.iterdir()]


def test_a_check_is_remembered_only_as_long_as_its_library(quantized, folder):
    program, backend = quantized.program(layer(quantized)), TvmBackend()
    backend.open(program, threads=1).close()
    backend.check_mark(program).touch()
    assert backend.check_mark(program).exists()
    next(folder.glob("*.so")).unlink()
    assert not backend.check_mark(program).exists()


def test_a_cache_that_cannot_be_written_or_linked_does_no_harm(quantized, folder, monkeypatch):
    y = layer(quantized)
    folder.parent.write_text("a file in the way")
    quantized.check(y)
    folder.parent.unlink()
    monkeypatch.setenv("CALIB_CXX", "no-such-compiler")
    quantized.check(y)
    assert not list(folder.iterdir())


def test_writers_at_once_leave_whole_files_and_the_oldest_make_room(tmp_path, monkeypatch):
    def add(key):
        return cache._add(tmp_path, key * 32, lambda path: path.write_bytes(bytes(1000)))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(add, "aaaa")) == {cache._find(tmp_path, "a" * 32)}
    monkeypatch.setattr(cache, "_KEPT_BYTES", 1500)
    newest = add("b")
    assert list(tmp_path.iterdir()) == [newest]


def test_a_missing_linker_is_named(quantized, tmp_path, monkeypatch):
    monkeypatch.setenv("CALIB_CXX", "no-such-compiler")
    with pytest.raises(BackendError, match="no-such-compiler is not installed"):
        TvmBackend().save(quantized.program(layer(quantized)), tmp_path / "model.so")


RUN = """if True:
    import sys, numpy, tvm
    from tvm.runtime.vm import VirtualMachine
    vm = VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
    print(vm["main"](tvm.runtime.tensor(numpy.ones((4, 6), "float32")))[0].shape)
    assert "calib" not in sys.modules"""


@pytest.mark.slow
@pytest.mark.parametrize("has_instructions", [True, False])
def test_a_fresh_process_runs_the_library_or_hears_why_not(
    quantized, tmp_path, monkeypatch, has_instructions
):
    if not has_instructions:
        monkeypatch.setattr(Cpu, "test", "false")
    TvmBackend().save(quantized.program(layer(quantized)), tmp_path / "model.so")
    command = [sys.executable, "-c", RUN, tmp_path / "model.so"]
    result = subprocess.run(command, capture_output=True, text=True)
    refusal = f"built for the target {find_cpu().name}, whose instructions this CPU lacks"
    assert (refusal in result.stderr) != has_instructions
    assert (result.stdout, result.returncode) == (("(4, 3)\n", 0) if has_instructions else ("", 1))
