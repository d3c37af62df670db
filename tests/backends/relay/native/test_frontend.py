import subprocess
import sys

import numpy as np
import onnx
import pytest
from tvm import relay

import calib
from calib.backends.relay.frontend import import_onnx
from calib.backends.relay.library import host_target
from tests.graphs import normal, parse, run

pytestmark = pytest.mark.slow

X = normal(2, 3, 4, 5, scale=2)


def write(folder, node, opset):
    constants = {"axes": np.int64([2, -1]), "pads": np.int64([1, 0, 2, 3]), "w": (5, 3)}
    constants["none"] = np.int64([])
    text = f"(float[2, 3, 4, 5] x) => (float[?, ?, ?, ?] y) {{ y = {node} }}"
    onnx.save(parse(text, opset=opset, **constants), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("ReduceSum(x, axes)", 13),
        ("ReduceSum<noop_with_empty_axes = 1>(x, none)", 13),
        ("ReduceMean<noop_with_empty_axes = 1>(x, axes)", 18),
        ("ReduceL2(x, axes)", 18),
        ("ReduceMax(x)", 18),
        ("Pad(x, pads, , axes)", 18),
        ('Gelu<approximate = "tanh">(x)', 20),
        ("MatMul(x, w)", 17),
    ],
)
def test_the_module_means_what_the_model_does(tmp_path, node, opset):
    path = write(tmp_path, node, opset)
    mod, _ = import_onnx(path, {"x": X.shape})
    got = relay.create_executor("graph", mod, target=host_target()).evaluate()(X).numpy()
    np.testing.assert_allclose(got, run(str(path), X)[0], atol=1e-5)


def test_an_unknown_operator_is_named(tmp_path):
    path = write(tmp_path, "GroupNormalization<num_groups = 1>(x, w, w)", 21)
    with pytest.raises(calib.BackendError, match="GroupNormalization"):
        import_onnx(path, {"x": X.shape})


def test_an_onnx_without_its_type_table(tmp_path):
    code = """
import pathlib, sys, onnx
from calib.backends.relay.frontend import import_onnx
sys.modules.pop("onnx.mapping", None)
onnx.__path__ = []
print(import_onnx(pathlib.Path(sys.argv[1]), {})[0]["main"].ret_type.dtype)
"""
    command = [sys.executable, "-c", code, write(tmp_path, "Relu(x)", 17)]
    assert subprocess.check_output(command, text=True).split()[-1] == "float32"
