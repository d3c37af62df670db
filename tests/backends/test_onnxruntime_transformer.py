"""What ONNX Runtime makes of a quantized transformer block."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest

import calib
from tests.backends.test_onnxruntime import kernels
from tests.graphs import normal, parse

BLOCK = """(float[N, T, 16] x, float[N, 1, T] mask) => (float[N, T, 16] y) {
    qp = MatMul(x, wq)
    q = Add(qp, bq)
    k = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(q, k)
    [masking] logits = Add(scores, mask)
    [softmax] weights = Softmax(logits)
    mixed = MatMul(weights, x)
    op = MatMul(mixed, wo)
    o = Add(op, bo)
    [skip1] s = Add(o, x)
    [norm1] h = LayerNormalization(s, gamma, beta)
    up = MatMul(h, w1)
    u = Add(up, b1)
    scaled = Div(u, root)
    erf = Erf(scaled)
    shifted = Add(erf, one)
    gated = Mul(u, shifted)
    g = Mul(gated, half)
    dp = MatMul(g, w2)
    d = Add(dp, b2)
    [skip2] t = Add(d, h)
    [norm2] y = LayerNormalization(t, gamma, beta)
}"""


@pytest.mark.parametrize("refine", ["none", "fast"])
def test_layers_turn_integer_and_the_float_fusions_survive(refine, tmp_path):
    shapes = {"wq": (16, 16), "wo": (16, 16), "w1": (16, 32), "w2": (32, 16), "b1": (32,)}
    shapes |= dict.fromkeys(("bq", "bo", "b2", "beta"), (16,))
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    model = parse(BLOCK, gamma=np.geomspace(0.1, 30, 16, dtype=np.float32), **shapes, **numbers)
    batch = [normal(8, 6, 16), np.zeros((8, 1, 6), np.float32)]
    quantized = calib.quantize(model, calib.calibrate(model, [batch], refine=refine))
    onnx.save(model, tmp_path / "float.onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", calib.CalibWarning)  # On a CPU without VNNI.
        quantized.save(tmp_path / "int8.onnx")

    before, after = (Counter(kernels(tmp_path / name)) for name in ("float.onnx", "int8.onnx"))
    assert (after["MatMulIntegerToFloat"], after["DequantizeLinear"]) == (4, 0)
    assert after["BiasGelu"] == before["BiasGelu"] == 1
    assert after["SkipLayerNormalization"] >= before["SkipLayerNormalization"]
    assert {"masking", "softmax", "skip1", "norm1", "skip2", "norm2"} <= set(quantized.float_ops)
