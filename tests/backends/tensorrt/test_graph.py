import numpy as np
import onnx
import onnx_ir as ir
import pytest

import calib
from tests.graphs import normal, parse, run, small_resnet, sqnr

X = normal(4, 3, 12, 12)


def export(model, data, path):
    calibration = calib.calibrate(model, data, calibrator="min-max", refine="none")
    calib.quantize(model, calibration, calib.backend("tensorrt", route="explicit")).save(path)
    onnx.checker.check_model(path, full_check=True)
    return {node.name: node for node in ir.load(path).graph}


def sources(node):
    return [value.producer() and value.producer().op_type for value in node.inputs]


def test_residuals_and_pooling_are_placed_to_fuse(tmp_path):
    nodes = export(small_resnet(), X, tmp_path / "m.onnx")
    assert sources(nodes["stem"]) == ["DequantizeLinear", "DequantizeLinear", None]
    assert sources(nodes["skip"]) == ["Conv", "DequantizeLinear"]
    assert sources(nodes["pool"]) == ["Relu"]
    for node in nodes.values():
        if node.op_type == "DequantizeLinear":
            zero_point = node.inputs[2].const_value.numpy()
            assert sources(node)[0] == "QuantizeLinear"
            assert (zero_point.dtype, zero_point.any()) == (np.int8, False)
            assert ("axis" in node.attributes) == bool(zero_point.ndim)
    assert sqnr(run(small_resnet(), X)[0], run(tmp_path / "m.onnx", X)[0]) > 28


@pytest.mark.parametrize("scaling", ["Div(raw, c)", "Mul(c, raw)"])
def test_attention_is_rounded_at_both_products_and_scaled_before_them(tmp_path, scaling):
    model = parse(
        f"""(float[2, 5, 8] x, float[2, 1, 5] mask) => (float[2, 5, 8] y) {{
            q = MatMul(x, w)
            k = Transpose<perm = [0, 2, 1]>(x)
            [scores] raw = MatMul(q, k)
            scaled = {scaling}
            [masking] logits = Add(scaled, mask)
            weights = Softmax(logits)
            [mixing] y = MatMul(weights, x)
        }}""",
        w=normal(8, 8, scale=0.1),
        c=np.float32(2),
    )
    inputs = [normal(2, 5, 8), np.float32([[[0, 0, 0, 0, -1e4]]] * 2)]
    nodes = export(model, [inputs], tmp_path / "m.onnx")
    assert sources(nodes["scores"]) == sources(nodes["mixing"]) == ["DequantizeLinear"] * 2
    assert sources(nodes["masking"]) == ["MatMul", None]
    assert sqnr(run(model, *inputs)[0], run(tmp_path / "m.onnx", *inputs)[0]) > 28
