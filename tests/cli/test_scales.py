import json

import onnx
import pytest

import calib
from tests.cli.conftest import contents


def test_the_scales_come_with_their_model(cli, folder):
    result = cli("scales model.onnx --calibration model.calib -o s.json --scheme symmetric")
    assert result.status == 0
    scales = json.loads((folder / "s.json").read_text())
    assert scales == calib.Calibration.load("model.calib").scales("model.onnx", "symmetric")
    assert scales["activations"]["x"]["scale"] == pytest.approx(1 / 127)
    assert set(scales["weights"]) < {node.name for node in onnx.load("s.json.onnx").graph.node}


@pytest.mark.parametrize("output", ["model", "model.calib", "absent/s.json", "."])
def test_a_bad_output_changes_nothing(cli, folder, output):
    before = contents(folder)
    assert cli(f"scales model.onnx --calibration model.calib -o {output}").status == 2
    assert contents(folder) == before
