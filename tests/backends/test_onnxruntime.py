import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import calib
from tests.backends.checks import one_layer
from tests.graphs import normal, parse, run, small_resnet, sqnr

X = normal(4, 3, 12, 12)


def save(model, x, path, **options):
    calib.quantize(model, calib.calibrate(model, x, calibrator="min-max"), **options).save(path)


def kernels(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("fused.onnx"))
    onnxruntime.InferenceSession(path, options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric"])
def test_the_saved_model_is_standard_and_fuses(tmp_path, scheme):
    path = tmp_path / "model.onnx"
    save(small_resnet(), X, path, scheme=scheme)

    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert sqnr(run(small_resnet(), X)[0], run(path, X)[0]) > 28
    fused = kernels(path)
    assert [fused.count(op) for op in ("QLinearConv", "QLinearAdd", "QGemm")] == [3, 1, 1]
    assert not {"Conv", "Gemm", "Add"} & set(fused)


@pytest.mark.parametrize("shape", ["N, 5, 16", "2, 5, 16", "N, 16"])
def test_a_matmul_with_bias_runs_in_integers(tmp_path, shape):
    model = parse(
        f"(float[{shape}] x) => (float[{shape}] y) {{ a = MatMul(x, w) y = Add(a, b) }}",
        w=(16, 16),
        b=(16,),
    )
    save(model, normal(2, 16) if shape == "N, 16" else normal(2, 5, 16), tmp_path / "model.onnx")
    fused = set(kernels(tmp_path / "model.onnx"))
    assert fused & {"MatMulIntegerToFloat", "QGemm"}


def test_a_transposed_convolution_between_layers_computes_what_its_graph_says(tmp_path):
    model = parse(
        """(float[4, 3, 12, 12] x) => (float[4, 3, 13, 13] y) {
            a = Conv(x, w)
            b = ConvTranspose(a, v)
            y = Conv(b, w)
        }""",
        w=(3, 3, 1, 1),
        v=(3, 3, 2, 2),
    )
    path = tmp_path / "model.onnx"
    save(model, X, path)
    [fused] = onnxruntime.InferenceSession(path).run(None, {"x": X})
    assert sqnr(run(path, X)[0], fused) > 55


def test_a_child_process_does_not_import_the_graph_libraries():
    code = """
import sys, calib.backends.process.child, calib.backends.onnxruntime as backend
backend.int8_weights_saturate()
print(sorted({"onnx_ir", "onnxscript", "scipy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_closed_runner_says_so():
    model, x = one_layer("MatMul", (1, 4), np.eye(4, dtype=np.float32)), np.ones((1, 4), np.float32)
    runner = calib.quantize(model, calib.calibrate(model, x)).open()
    runner.close()
    with pytest.raises(calib.BackendError, match="runner is closed"):
        runner([x])


DENSE = parse(
    """(float[N, 5, 64] x) => (float[N, 8] y) {
        a = MatMul(x, w)
        b = Add(a, bias)
        c = Flatten(b)
        y = Gemm<transB = 1>(c, v, last)
    }""",
    w=(64, 16),
    bias=(16,),
    v=(8, 80),
    last=(8,),
)


@pytest.mark.parametrize(
    ("format", "wanted"),
    [("w8a8-dynamic", {"MatMulIntegerToFloat", "QGemm"}), ("w8", {"MatMul", "Gemm"})],
)
def test_each_format_gets_its_own_kernels(tmp_path, format, wanted):
    calibration, path = calib.calibrate(DENSE, normal(4, 5, 64)), tmp_path / "model.onnx"
    plan = calibration.plan(DENSE).with_formats(format)
    calib.quantize(DENSE, calibration, plan=plan).save(path)
    fused = kernels(path)
    assert {op for op in fused if "MatMul" in op or "Gemm" in op} == wanted
    assert "DequantizeLinear" not in fused
    matrices = [each for each in onnx.load(path).graph.initializer if min(each.dims, default=0) > 1]
    sizes = [onnx.numpy_helper.to_array(x).itemsize for x in matrices if len(x.dims) == 2]
    assert sizes == [1, 1]


@pytest.mark.parametrize("activation", ["Clip(a, zero, six)", "Tanh(a)"])
def test_gains_for_the_rounding_cost_a_w8_layer_nothing(tmp_path, activation):
    model = parse(
        f"""(float[N, 8, 8, 8] x) => (float[N, 8, 6, 6] y) {{
            a = Conv(x, w)
            b = {activation}
            y = Conv<group = 8>(b, v)
        }}""",
        w=normal(8, 8, 1, 1) * np.geomspace(0.002, 2, 8, dtype=np.float32).reshape(8, 1, 1, 1),
        v=normal(8, 1, 3, 3) * np.geomspace(100, 1, 8, dtype=np.float32).reshape(8, 1, 1, 1),
        zero=np.float32(0),
        six=np.float32(6),
    )
    x, path = normal(8, 8, 8, 8), tmp_path / "model.onnx"
    calibration = calib.calibrate(model, x, refine=["depthwise-scales"])
    assert calibration.adjustments
    plan = calibration.plan(model).with_formats("w8")
    calib.quantize(model, calibration, plan=plan).save(path)
    assert kernels(path) == ["FusedConv", "Conv"]
    assert sqnr(run(model, x)[0], onnxruntime.InferenceSession(path).run(None, {"x": x})[0]) > 38


@pytest.mark.parametrize(
    ("layer", "x", "w", "gains"),
    [
        ("MatMul", (2, 3, 4), (4, 4), (4,)),
        ("Gemm<transB = 1>", (2, 4), (4, 4), (1, 4)),
        ("Conv", (2, 4, 4, 4), (6, 4, 1, 1), (4, 1, 1)),
        ("Conv<group = 2>", (2, 4, 4, 4), (6, 2, 3, 3), (1, 4, 1, 1)),
        ("Conv", (2, 4, 4, 4), (6, 4, 1, 1), (4,)),  # Along the width, so it must stay.
    ],
)
def test_factors_of_the_channels_go_into_w8_weights(tmp_path, layer, x, w, gains):
    free, path = ", ".join("?" * len(x)), tmp_path / "model.onnx"
    text = f"(float{list(x)} x) => (float[{free}] y) {{ a = Mul(x, gains) y = {layer}(a, w) }}"
    model, x = parse(text, w=w, gains=gains), normal(*x)
    calibration = calib.calibrate(model, x, refine="none")
    calib.quantize(model, calibration, plan=calibration.plan(model).with_formats("w8")).save(path)
    assert sqnr(run(model, x)[0], run(path, x)[0]) > 38
    assert ("Mul" in kernels(path)) == (layer == "Conv" and gains == (4,))
