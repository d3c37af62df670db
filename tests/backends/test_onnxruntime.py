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


def test_a_transposed_convolution_keeps_its_float_weights(tmp_path):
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
