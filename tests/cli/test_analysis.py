import json

import calib

COMMON = "model.onnx --calibration model.calib --data x.npy -q"


def test_inspect_prints_and_saves_each_layer(cli, folder):
    result = cli(f"inspect {COMMON} --limit 5 --json layers.json")
    saved = json.loads((folder / "layers.json").read_text())
    assert (result.status, saved["samples"]) == (0, 5)
    assert [layer["name"] for layer in saved["layers"]] == ["conv", "head"]
    assert f"{saved['layers'][0]['output_sqnr_db']:.1f}" in result.out


def test_tune_writes_a_calibration_and_its_evidence(cli, folder):
    result = cli(f"tune {COMMON} --labels y.npy -o tuned.calib --json tuned.json")
    saved = json.loads((folder / "tuned.json").read_text())
    assert (result.status, saved["passed"], saved["held_out"]["accuracy"]) == (0, True, 1)
    assert calib.Calibration.load("tuned.calib").excluded == ()


def test_a_budget_out_of_reach_fails_and_writes_no_calibration(cli, folder):
    """TensorRT has no `w8`, which holds this model's few weights exactly."""
    result = cli(f"tune {COMMON} --backend tensorrt --min-sqnr-db 120 -o tuned.calib")
    assert result.status == 1
    assert "NOT MET: every trial missed it" in result.out
    assert not (folder / "tuned.calib").exists()


def test_tune_overwrites_neither_its_input_nor_its_own_output(cli):
    assert "also an input" in cli(f"tune {COMMON} -o model.calib").err
    assert "both name" in cli(f"tune {COMMON} -o out --json out").err
