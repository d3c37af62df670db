import numpy as np
import onnx_ir as ir
import pytest

import calib
from tests.graphs import normal, parse, run


@pytest.mark.parametrize(
    ("addend", "operators"),
    [("bias", ["Gemm"]), *((name, ["MatMul", "Add"]) for name in ("x", "product", "cube"))],
)
def test_only_a_bias_joins_a_matmul(addend, operators):
    text = f"(float[2, 4] x) => (float[] y) {{ product = MatMul(x, w) y = Add(product, {addend}) }}"
    source, x = parse(text, w=(4, 4), bias=(4,), cube=(3, 2, 4)), normal(2, 4)
    model = calib.load_model(source).onnx
    assert [node.op_type for node in model.graph] == operators
    np.testing.assert_allclose(run(ir.to_proto(model), x), run(source, x), atol=1e-5)
