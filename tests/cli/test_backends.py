from importlib.metadata import version

import pytest

import calib
from calib.interface.lookup import BACKEND_NAMES


@pytest.fixture
def without_tvm(monkeypatch):
    monkeypatch.setattr(type(calib.backend("tvm")), "module", "absent_tvm")


def listing(result):
    assert result.status == 0
    return {line.split()[0]: line.split(maxsplit=2)[1:] for line in result.out.splitlines()}


def test_usable_backends_show_their_versions(cli):
    rows = listing(cli("backends"))
    assert list(rows) == list(BACKEND_NAMES)
    assert rows["onnxruntime"][0] == "usable"
    assert f"onnxruntime {version('onnxruntime')}" in rows["onnxruntime"][1]


def test_a_missing_backend_shows_its_remedy(cli, without_tvm):
    status, remedy = listing(cli("backends"))["tvm"]
    assert status == "unavailable"
    assert "[tvm]" in remedy


@pytest.mark.parametrize("command", ["quantize -o model.so", "compare --data x.npy"])
def test_asking_for_a_missing_backend_gives_status_3(cli, without_tvm, folder, command):
    result = cli(f"{command} model.onnx --calibration model.calib --backend tvm")
    assert result.status == 3
    assert "[tvm]" in result.out + result.err
    assert not (folder / "model.so").exists()
