"""What Relay's importer would misread. `python -m tests.operators relay` has ONNX's own cases."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tvm
from tvm.contrib.graph_executor import GraphModule

import calib
from calib.backends.relay import compiler
from calib.backends.relay.compiler import executor
from calib.backends.relay.expressions import calls, op_name
from calib.backends.relay.frontend import import_onnx
from calib.backends.relay.preparation import prepare
from tests.graphs import normal, parse, run, sqnr

pytestmark = [pytest.mark.slow, pytest.mark.relay_case]

X = normal(2, 3, 6, 5, scale=2)
CONSTANTS = {
    "axes": np.int64([2, -1]),
    "none": np.int64([]),
    "pads": np.int64([1, 0, 2, 3]),
    "last": np.int64([-1, 0]),
    "places": np.int64([[-1, -2], [0, -3]]),
    "planes": (2, 6, 5),
    "flat": np.int64([2, 3, 30]),
    "steps": np.int64([2, 18, 5]),
    "fractions": np.float32([1, 1, 1.7, 0.7]),
    "doubles": np.float32([1, 1, 2, 3]),
    "hundred": np.float32(100),
    "one": np.float32(1),
    "row": (5,),
    "matrix": (5, 3),
    "kernel": (3, 2, 3, 3),
    "gates": (1, 12, 5),
    "recurrence": (1, 12, 4),
    "boxes": np.float32([[0.2, 1, 0.6, 4.5], [-9, -2, 30, 11], [1, 1, 4, 5]]),
    "images": np.int64([1, 0, 1]),
}
ROI = "RoiAlign<output_height = 2, output_width = 3{}>(x, boxes, images)"
# Each case ends in `y`. Those of a group share one build.
GROUPS = {
    "axes": [
        "y = ReduceSum(x, axes)",
        "y = ReduceSum<noop_with_empty_axes = 1>(x, none)",
        "t = ReduceMax<keepdims = 0>(x) y = ReduceMin(t)",
        "y = Pad(x, pads, , axes)",
        "y = Unsqueeze(x, last)",
        "y = MatMul(x, matrix)",
        "y = MatMul(x, row)",
    ],
    "elementwise": [
        'y = Gelu<approximate = "tanh">(x)',
        "t = Mul(x, hundred) y = Softplus(t)",
        "t = Mul(x, hundred) y = LogSoftmax(t)",
        "y = Clip(x, one)",
        "y = Clip(x, , one)",
        "y = Clip(x, hundred, one)",
        "y = PRelu(x, row)",
        "y = Mean(x, row)",
        "y = Trilu<upper = 0>(x)",
    ],
    "negative indices": [
        "y = Gather<axis = -1>(x, last)",
        "y = GatherND(x, places)",
        "y = ScatterND(x, places, planes)",
    ],
    "windows": [
        "y = Resize(x, , fractions)",
        'y = Resize<mode = "linear">(x, , fractions)',
        'y = Resize<mode = "linear">(x, , doubles)',
        'y = ConvTranspose<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, kernel)',
        "y = ConvTranspose<group = 3, dilations = [2, 1], strides = [2, 3]>(x, kernel)",
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)",
        "y = MaxPool<kernel_shape = [2, 2], strides = [3, 3], ceil_mode = 1>(x)",
        "t = Reshape(x, flat) y = MaxPool<kernel_shape = [3]>(t)",
        "y = GlobalLpPool<p = 3>(x)",
    ],
    "regions": [
        "y = " + ROI.format(""),
        "y = " + ROI.format(", sampling_ratio = 2, spatial_scale = 0.5"),
        "y = " + ROI.format(', sampling_ratio = 2, mode = "max"'),
        "y = " + ROI.format(', coordinate_transformation_mode = "output_half_pixel"'),
    ],
    "recurrent": [
        f"t = Reshape(x, steps) y = GRU<hidden_size = 4, {option}>(t, gates, recurrence)"
        for option in ("linear_before_reset = 0", "linear_before_reset = 1")
    ],
}


def write(folder, *cases):
    numbered = [re.sub(r"\b([ty])\b", rf"\g<1>{index}", case) for index, case in enumerate(cases)]
    outputs = ", ".join(f"float[] y{index}" for index in range(len(cases)))
    text = f"(float[2, 3, 6, 5] x) => ({outputs}) {{ {' '.join(numbered)} }}"
    onnx.save(parse(text, opset=20, **CONSTANTS), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize("group", GROUPS)
def test_the_module_means_what_the_model_does(tmp_path, group):
    path = write(tmp_path, *GROUPS[group])
    graph = executor(import_onnx(path, {"x": X.shape}), {}, None)
    graph.run(x=X)
    for index, (case, wanted) in enumerate(zip(GROUPS[group], run(str(path), X), strict=True)):
        got = graph.get_output(index).numpy()
        assert got.shape == wanted.shape, case
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=3e-5, err_msg=case)


def test_the_importer_never_sees_a_clip_with_one_bound(tmp_path):
    """Upstream's drops it, though the build that the tests use does not."""
    path = write(tmp_path, "y = Clip(x, one)", "y = Clip(x, , one)")
    assert {"Max", "Min"} <= (found := {node.op_type for node in prepare(path, {}).graph})
    assert "Clip" not in found


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("[odd] y = Det(x)", "Det node 'odd'.*not supported"),
        ("[odd] t = NonZero(x) y = Cast<to = 1>(t)", "NonZero node 'odd'.*depends on the data"),
        ("t = ReduceMax<keepdims = 0>(x) [odd] y = Range(one, t, one)", "Range node 'odd'.*data"),
        ("t = Cast<to = 7>(x) [odd] y = ReduceSum(x, t)", "ReduceSum node 'odd'.*not constant"),
        ("[odd] t = Cast<to = 17>(x) y = Cast<to = 1>(t)", "Cast node 'odd'.*FLOAT8E4M3FN"),
        ("[odd] y = RandomNormalLike(x)", "RandomNormalLike node 'odd'.*same numbers"),
    ],
)
def test_a_refusal_names_the_node_and_the_reason(tmp_path, case, message):
    with pytest.raises(calib.BackendError, match=message):
        import_onnx(write(tmp_path, case), {"x": X.shape})


def test_a_failed_build_names_the_node(monkeypatch):
    def lower(mod, target):
        if "cos" in map(op_name, calls(mod)):
            raise RuntimeError("no kernel")
        return mod

    monkeypatch.setattr(compiler, "lower", lower)
    model = parse(
        "(float[1, 8] x) => (float[1, 4] y) { t = MatMul(x, w) [odd] y = Cos(t) }", w=(8, 4)
    )
    quantized = calib.quantize(model, calib.calibrate(model, normal(4, 8)), "relay")
    with pytest.raises(calib.BackendError, match="Cos node 'odd': no kernel"):
        quantized.open()


def test_an_index_out_of_range_or_nan_stops_the_saved_library(tmp_path):
    model = parse(
        """(int64[1, 3] ids, float[1, 3, 8] x) => (float[1, 3, 4] y) {
            [words] a = Gather(table, ids)
            b = Add(a, x)
            y = MatMul(b, w)
        }""",
        table=(50, 8),
        w=(8, 4),
    )
    ids, x = np.int64([[49, -50, -1]]), normal(1, 3, 8)
    calibration = calib.calibrate(model, {"ids": ids, "x": x})
    calib.quantize(model, calibration, "relay").save(tmp_path / "model.so")
    graph = GraphModule(tvm.runtime.load_module(str(tmp_path / "model.so"))["default"](tvm.cpu()))
    for token in (50, -51, 2**40):
        with pytest.raises(tvm.TVMError, match="Gather node 'words' got an index that is out of"):
            graph.run(ids=np.int64([[0, token, 0]]), x=x)
    with pytest.raises(tvm.TVMError, match="the input 'x' holds NaN"):
        graph.run(ids=ids, x=x * np.float32(np.nan))
    graph.run(ids=ids, x=x)
    assert sqnr(run(model, ids, x)[0], graph.get_output(0).numpy()) > 30


def test_an_onnx_without_its_type_table(tmp_path):
    code = """
import pathlib, sys, onnx
from calib.backends.relay.frontend import import_onnx
sys.modules.pop("onnx.mapping", None)
onnx.__path__ = []
print(import_onnx(pathlib.Path(sys.argv[1]), {})["main"].ret_type.dtype)
"""
    command = [sys.executable, "-c", code, write(tmp_path, "y = Relu(x)")]
    assert subprocess.check_output(command, text=True).split()[-1] == "float32"
