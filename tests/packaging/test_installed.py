"""The whole job outside the checkout, on the oldest Python and the newest."""

import json

import numpy as np
import onnx
import pytest

import calib
from tests.cli.conftest import classifier
from tests.packaging.environments import Environment

pytestmark = pytest.mark.slow

COMPARE = ("compare", "model.onnx", "--calibration-data", "x.npy", "--data", "x.npy")
OUTPUTS = ("--labels", "y.npy", "--json", "r.json", "--html", "r.html")
IMPORTABLE = "import pkgutil; print(*(module.name for module in pkgutil.iter_modules()))"
FRAMEWORKS = {"torch", "tvm", "openvino", "tensorrt", "dask", "pandas"}
CALLS_BY_EXTRA = {
    "dask": "calib.sweep('model.onnx', 'x.npy', 'x.npy', scheduler='inproc://unused')",
    "pandas": "calib.SweepResults([]).to_dataframe()",
}


@pytest.mark.parametrize(("python", "source"), [("3.10", "wheel"), ("3.13", "git")])
def test_the_core_does_the_whole_job_and_an_extra_adds_tvm(python, source, request, tmp_path):
    if source == "wheel":
        url = request.getfixturevalue("wheel").as_uri()
    else:
        url = f"git+{request.getfixturevalue('repository').as_uri()}"
    write_job(tmp_path)
    user = Environment(python, tmp_path)

    user.install(f"calib @ {url}")
    assert not FRAMEWORKS & set(user.run("python", "-c", IMPORTABLE).stdout.split())
    imported = user.run("python", "-c", "import calib; print(calib.__file__)").stdout
    assert f"venv/lib/python{python}/" in imported
    for command in (["calib"], ["python", "-m", "calib"]):
        assert user.run(*command, "--version").stdout == f"calib, version {calib.__version__}\n"
    user.run("calib", *COMPARE, *OUTPUTS, "--backend", "onnxruntime")
    assert_measured("onnxruntime", tmp_path)
    assert_missing_extras_name_their_commands(user)

    user.install(f"calib[tvm] @ {url}")
    user.run("python", "-m", "calib", *COMPARE, *OUTPUTS)
    assert_measured("tvm", tmp_path)


def write_job(folder):
    labels = np.arange(12) % 3
    samples = np.random.default_rng(0).random((12, 3, 8, 8), dtype=np.float32)
    samples[np.arange(12), labels] += 1
    onnx.save(classifier(), folder / "model.onnx")
    np.save(folder / "x.npy", samples)
    np.save(folder / "y.npy", labels)


def assert_measured(backend, folder):
    report = json.loads((folder / "r.json").read_text(encoding="utf-8"))
    rows = {row["precision"]: row for row in report["rows"] if row["backend"] == backend}
    assert report["passed"]
    assert rows.keys() == {"fp32", "int8"}
    page = (folder / "r.html").read_text(encoding="utf-8")
    for row in rows.values():
        assert (row["status"], row["accuracy"]) == ("measured", 1)
        assert row["fps"] > 0
    assert backend in page
    assert "<svg" in page
    assert "<style" in page


def assert_missing_extras_name_their_commands(user):
    listing = user.run("calib", "backends").stdout.splitlines()
    messages = {line.split()[0]: line for line in listing}
    messages["tvm"] = user.run("calib", *COMPARE, "--backend", "tvm", status=3).stdout
    for extra, call in CALLS_BY_EXTRA.items():
        failure = user.run("python", "-c", f"import calib; {call}", status=1)
        messages[extra] = failure.stderr.splitlines()[-1]
    for extra in ("tvm", "openvino", "tensorrt", "dask", "pandas"):
        assert f'pip install ".[{extra}]"' in " ".join(messages[extra].split())
