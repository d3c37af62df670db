"""The ends of detectors, where the data decides how long tensors are."""

import numpy as np
import onnx_ir as ir
import pytest

import calib
from calib.graph.model import load_model
from tests.backends.checks import saved_run
from tests.backends.tvm.graphs import kernels
from tests.backends.tvm.test_free_shapes import model_of, program_of, saved
from tests.graphs import normal, run, sqnr

# As torchvision exports it: a threshold, the best few, and suppression unless nothing is left.
SELECTION = """(float[12, 4] boxes, float[12] scores) => (float[?, 4] y, float[?, 2] z, float sum) {
    high = Greater(scores, threshold)
    found = NonZero(high)
    places = Transpose(found)
    some = GatherND(scores, places)
    count = Shape(some)
    limits = Concat<axis = 0>(count, at3)
    k = ReduceMin(limits)
    best, order = TopK(some, k)
    corners = GatherND(boxes, places)
    candidates = Gather(corners, order)
    size = Size(candidates)
    is_empty = Equal(size, none)
    kept = If(is_empty) <
        then_branch = skip () => (int64[?] nothing) { nothing = Identity(order) },
        else_branch = suppress () => (int64[?] chosen) {
            batch = Unsqueeze(candidates, at0)
            classes = Unsqueeze(best, front)
            table = NonMaxSuppression(batch, classes, end, overlap)
            chosen = Gather<axis = 1>(table, last)
        }>
    y = Gather(candidates, kept)
    z = Reshape(y, pairs)
    sum = ReduceSum<keepdims = 0>(some)
}"""
SETTINGS = {
    "threshold": np.float32(0),
    "overlap": np.float32([0.05]),
    "none": np.int64(0),
    "last": np.int64(2),
    "front": np.int64([0, 1]),
    "pairs": np.int64([-1, 2]),
}


def assert_same(machine, model, *inputs):
    for got, wanted in zip(machine(inputs), run(model, *inputs), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.slow
def test_selection_of_many_boxes_of_one_and_of_none_needs_no_python(tmp_path):
    model = model_of(SELECTION, **SETTINGS)
    machine = saved(program_of(ir.to_proto(load_model(model).onnx), tmp_path, (12, 4), (12,)))
    boxes, scores = normal(12, 4), normal(12, seed=1)
    for passing in (12, 2, 1, 0):
        assert_same(
            machine, model, boxes, scores - np.sort([*scores, -9])[::-1][passing].astype("f")
        )
    assert b"relax.run." not in (tmp_path / "model.so").read_bytes()


def test_places_in_a_tensor_of_any_shape_and_as_many_as_an_input_asks_for(tmp_path):
    model = model_of(
        """(float[N, 5] x, int64[1] k) => (int64[2, ?] places, float[N, ?] best) {
            positive = Relu(x)
            places = NonZero(positive)
            best, order = TopK<largest = 0>(x, k)
        }"""
    )
    machine = saved(program_of(model, tmp_path, (2, 5), (1,)))
    assert_same(machine, model, normal(3, 5), np.int64([4]))
    assert_same(machine, model, -abs(normal(2, 5)), np.int64([1]))


@pytest.mark.slow
def test_lengths_that_must_agree_are_checked(tmp_path):
    model = model_of(
        """(float[6] a, float[6] b) => (int64[1, ?] y) {
            first = NonZero(a)
            second = NonZero(b)
            y = Add(first, second)
        }"""
    )
    machine = saved(program_of(model, tmp_path, (6,), (6,)))
    a = np.float32([1, 0, 1, 1, 0, 0])
    assert_same(machine, model, a, a[::-1].copy())
    with pytest.raises(ValueError, match="do not match"):
        machine([a, a + 1])


@pytest.mark.slow
def test_an_int8_layer_takes_as_many_rows_as_were_selected():
    model = model_of(
        """(float[40, 16] x) => (float[?, 8] y) {
            score = Gather<axis = 1>(x, one)
            high = Greater(score, threshold)
            rows = Compress<axis = 0>(x, high)
            [head] y = MatMul(rows, w)
        }""",
        threshold=np.float32(0),
        w=(16, 8),
    )
    x = normal(40, 16)
    quantized = calib.quantize(model, calib.calibrate(model, [x], formats="w8a8"), "tvm")
    assert kernels(quantized.relax_module("before")) == ["int8"]
    assert sqnr(run(model, x)[0], saved_run(quantized, "tvm", x)[0]) > 30
    assert saved_run(quantized, "tvm", -abs(x))[0].shape == (0, 8)
