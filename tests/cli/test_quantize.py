import numpy as np
import onnx
import onnxruntime
import pytest

import calib
from calib.cli.values import named_shape

QUANTIZE = "quantize model.onnx --calibration model.calib -o int8.onnx"


def input_scale(path):
    graph = onnx.load(path).graph
    [scale] = [n.input[1] for n in graph.node if n.op_type == "QuantizeLinear" and "x" in n.input]
    return next(onnx.numpy_helper.to_array(t) for t in graph.initializer if t.name == scale)


def test_the_written_model_runs_without_calib(cli):
    result = cli(f"{QUANTIZE} --target avx2")
    assert result.status == 0
    assert result.out.endswith("Wrote int8.onnx\n")
    [scores] = onnxruntime.InferenceSession("int8.onnx").run(None, {"x": np.load("x.npy")})
    assert scores.argmax(axis=1).tolist() == np.load("y.npy").tolist()


def test_it_gives_the_sqnr_of_a_plan_that_was_measured_and_of_no_other(cli):
    sqnr_db = calib.Calibration.load("model.calib").sqnr_db
    assert cli(QUANTIZE).out.splitlines()[-2].startswith(f"SQNR {sqnr_db:.1f} dB; work: ")
    edited = cli(f"{QUANTIZE} --format w8a8 --format conv=float").out.splitlines()[-2]
    assert edited == "unverified; work: 99.7% float, 0.3% w8a8"


@pytest.mark.parametrize(("scheme", "steps"), [("symmetric", 127), ("asymmetric", 255)])
def test_scheme(cli, scheme, steps):
    assert cli(f"{QUANTIZE} --scheme {scheme}").status == 0
    assert input_scale("int8.onnx") == pytest.approx(1 / steps)


def test_an_excluded_node_is_reported_as_float(cli):
    assert "head" not in cli(QUANTIZE).out
    assert cli("calibrate model.onnx --data x.npy --exclude head -o model.calib").status == 0
    assert "head" in cli(QUANTIZE).out


@pytest.mark.parametrize("name", ["x", "input:0", "a: b", "/x/y", "=1+1", "a,b"])
def test_a_shape_may_belong_to_any_name(name):
    assert named_shape(f"{name}=1x3") == (name, (1, 3))
    assert named_shape(f"{name}=1x3,4x3,16x3") == (name, ((1, 3), (4, 3), (16, 3)))


def test_names_cannot_act_on_the_terminal(cli):
    model = onnx.load("model.onnx")
    model.graph.node[-1].name = "head\x1b]0;"
    onnx.save(model, "model.onnx")
    assert cli("calibrate model.onnx --data x.npy --exclude Gemm -o model.calib").status == 0
    lines = cli(f"{QUANTIZE}\x1b]0;").out.splitlines()
    assert "  head\\x1b]0;: it was excluded" in lines
    assert lines[-1] == "Wrote int8.onnx\\x1b]0;"
