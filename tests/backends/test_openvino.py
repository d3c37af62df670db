import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import calib
from calib.backends.openvino import import_openvino
from tests.backends.checks import assert_close
from tests.graphs import normal, parse, run, small_resnet, sqnr

X = normal(4, 3, 12, 12)


def quantize(model, x, **options):
    return calib.quantize(model, calib.calibrate(model, x, refine="none"), "openvino", **options)


def layer_precisions(path):
    compiled = import_openvino().Core().compile_model(path, "CPU")
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    return [
        node["runtimePrecision"].astype(str)
        for node in nodes
        if node["layerType"].astype(str) in ("Convolution", "FullyConnected", "MatMul")
    ]


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric"])
def test_every_layer_runs_on_an_integer_kernel(scheme, tmp_path):
    tokens = parse(
        """(float[N, T, 32] x) => (float[N, T, 32] y) {
            a = MatMul(x, w)
            b = Add(a, bias)
            c = Tanh(b)
            y = MatMul(c, w)
        }""",
        w=(32, 32),
        bias=(32,),
    )
    for model, x in ((small_resnet(), X), (tokens, normal(2, 5, 32))):
        quantize(model, x, scheme=scheme).save(tmp_path / "model.xml")
        precisions = layer_precisions(tmp_path / "model.xml")
        layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
        assert len(precisions) == len(layers)
        assert set(precisions) <= {"u8", "i8"}


def test_the_saved_model_runs_without_calib(tmp_path):
    quantize(small_resnet(), X).save(tmp_path / "model.xml")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.bin", "model.xml"]
    compiled = import_openvino().Core().compile_model(tmp_path / "model.xml", "CPU")
    assert sqnr(run(small_resnet(), X)[0], compiled(X)[0]) > 28


def test_dense_layers_of_fixed_shape_escape_the_faulty_fusion(tmp_path):
    model = parse(
        "(float[4, 32] x) => (float[4, 32] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }",
        w=(32, 32),
    )
    quantized = assert_close("openvino", model, normal(4, 32))
    with pytest.warns(calib.CalibWarning, match="SNIPPETS_MODE"):
        quantized.save(tmp_path / "model.xml")


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(calib.OptionError, match=r"\*\.xml"):
        quantize(small_resnet(), X).save(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_outputs_outlive_the_next_run():
    with quantize(small_resnet(), X).open(threads=1) as runner:
        [first] = runner([X])
        kept = first.copy()
        runner([-X])
    np.testing.assert_array_equal(first, kept)


def test_telemetry_is_not_loaded_until_the_user_asks_for_the_converter():
    code = """if True:
        import sys
        from calib.backends.openvino import import_openvino
        openvino = import_openvino()
        print("openvino_telemetry" in sys.modules, callable(openvino.convert_model))"""
    assert python(code, CI="true") == "False True"  # Under CI, the converter sends nothing either.


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is an x86 instruction set")
def test_saturation_without_vnni_is_detected_and_avoided():
    code = """if True:
        from calib.backends.openvino import int8_weights_saturate, np
        from tests.backends.checks import assert_close, one_layer
        model = one_layer("MatMul", (4, 64), np.ones((64, 16), np.float32))
        assert_close("openvino", model, np.ones((4, 64), np.float32), decibels=60)
        print(int8_weights_saturate())"""
    assert python(code, ONEDNN_MAX_CPU_ISA="AVX2") == "True"
