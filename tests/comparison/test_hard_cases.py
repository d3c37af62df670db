"""Backends that die, and names that look like markup, through a whole comparison."""

import onnx
import pytest

import calib
from calib.cli import main
from tests.backends.process.faulty import Faulty
from tests.comparison.models import calibrate, classifier, compare, features, graph

NAMES = ["input:0", "a: b", "/x/y", "<b>", "=1+1", "[red]", "[/red]", "w_scale"]


@pytest.mark.slow
def test_a_killed_or_hung_process_costs_only_its_row():
    model, x = classifier(), features(8)
    backends = [
        Faulty("get_killed", when="open", label="killed"),
        Faulty("hang", label="hung"),
        "onnxruntime",
    ]
    options = {"backends": backends, "precisions": ["int8"], "timeout": 8, "max_drop": 0.2}
    killed, hung, healthy = compare(model, calibrate(model, x), x, **options).rows
    assert (killed.status, hung.status, healthy.status) == ("failed", "failed", "measured")
    assert "signal 9" in killed.reason
    # Its first run is the check of the build.
    assert "timed out after 8 s while building the model" in hung.reason
    assert healthy.passed


def test_odd_names_survive_flags_files_and_reports(tmp_path, monkeypatch, capsys):
    def cli(command, *flags):
        assert not main([*command.split(), *flags], standalone_mode=False)
        return capsys.readouterr().out

    model = graph("(float[N, 16] x) => (float[N, 10] y)", "y = MatMul(x, w)")
    model.graph.input[0].name = model.graph.node[0].input[0] = "[red] in:0"
    for name in NAMES:
        model.graph.node.add(op_type="Tanh", name=name, input=model.graph.node[-1].output)
        model.graph.node[-1].output.append(name)
    model.graph.output[0].name = NAMES[-1]
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")

    cli("calibrate model.onnx --data random -o c.calib", *(f"--exclude={name}" for name in NAMES))
    assert set(NAMES) <= set(calib.Calibration.load("c.calib").ranges)
    listed = cli("quantize model.onnx --calibration c.calib -o int8.onnx --target avx2")
    assert all(f"  {name}: it was excluded\n" in listed for name in NAMES)

    calibration = calib.Calibration.load("c.calib")
    compare(model, calibration, features(4), precisions=["int8"]).save("report.json")
    report = calib.Report.load("report.json")
    assert list(report.rows[0].float_ops) == NAMES
    assert "[red] in:0 [1, 16]" in str(report)
