import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import calib
from calib.backends.onnxruntime import int8_weights_saturate
from tests.backends.checks import one_layer
from tests.graphs import normal, parse, run, small_resnet, sqnr

X = normal(4, 3, 12, 12)


def save(model, x, path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calib.quantize(model, calib.calibrate(model, x, calibrator="min-max"), **options).save(path)
    return [str(warning.message) for warning in caught if warning.category is calib.CalibWarning]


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


def test_the_avx2_target_is_exact_in_a_plain_session(tmp_path):
    model = one_layer("MatMul", (4, 64), np.ones((64, 16), np.float32))
    x, path = np.ones((4, 64), np.float32), tmp_path / "model.onnx"
    assert bool(save(model, x, path)) == int8_weights_saturate()
    assert save(model, x, path, target="avx2") == []
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, {"x": x})[0], 64, 1e-5)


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
