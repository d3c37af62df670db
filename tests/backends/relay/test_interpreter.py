"""Finding the Python that has Relay. The environments here hold an empty folder in its place."""

import shutil
import sys
import venv
from pathlib import Path

import pytest

import calib
from calib.backends.relay.interpreter import VARIABLE, other_interpreter
from calib.backends.relay.library import runs_here, target_text
from calib.errors import BackendUnavailableError

OURS = Path(calib.__file__).parent


@pytest.fixture
def packages(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setenv(VARIABLE, str(tmp_path / "bin" / "python"))
    return tmp_path / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"


def assert_unavailable(message):
    with pytest.raises(BackendUnavailableError, match=message):
        other_interpreter()


def test_without_the_variable_the_remedy_is_named(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert_unavailable(f"TVM 0.14 to 0.19 .* set {VARIABLE}")


def test_something_that_is_no_python(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "missing"))
    assert_unavailable("missing, which cannot be run")
    monkeypatch.setenv(VARIABLE, shutil.which("true"))
    assert_unavailable("does not answer as Python")


def test_our_own_search_path_does_not_count(packages, monkeypatch):
    assert_unavailable("has no Relay")
    (packages / "tvm" / "relay").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(OURS.parent))
    monkeypatch.chdir(OURS.parent)
    assert_unavailable("has no calib; run .* pip install")


def test_its_calib_must_have_our_sources(packages, tmp_path):
    (packages / "tvm" / "relay").mkdir(parents=True)
    shutil.copytree(OURS, packages / "calib", ignore=shutil.ignore_patterns("__pycache__"))
    (packages / "calib" / "errors.py").write_text("")
    assert_unavailable("has a different calib")
    shutil.copy(OURS / "errors.py", packages / "calib")
    assert other_interpreter().path == str(tmp_path / "bin" / "python")


def test_targets_always_have_a_triple():
    assert "-mtriple=x86_64" in target_text("avx512-vnni")
    assert "-mtriple=" in target_text("llvm -mcpu=znver3")
    assert target_text("llvm -mtriple=aarch64-linux-gnu") == "llvm -mtriple=aarch64-linux-gnu"
    with pytest.raises(calib.OptionError, match="choose from avx512-vnni"):
        target_text("cuda")


def test_a_spelt_out_target_runs_only_where_its_cpu_would():
    assert runs_here("llvm")
    assert runs_here("llvm -mcpu=cascadelake") == runs_here("avx512-vnni")
    assert not runs_here("llvm -mtriple=riscv64-linux-gnu")


def test_routes():
    assert calib.backend("relay", route="quantize").schemes == ("symmetric",)
    with pytest.raises(calib.OptionError, match="choose from qnn, quantize"):
        calib.backend("relay", route="int8")
