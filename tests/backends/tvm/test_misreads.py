"""What TVM's converters get wrong or lack gives ONNX Runtime's results, in both Relax modules."""

import numpy as np
import pytest
from onnx import TensorProto, parser

from calib.backends.tvm import TvmBackend
from calib.backends.tvm.importer import preparation
from calib.errors import BackendError
from tests.backends.tvm.graphs import Graph


@pytest.fixture
def g(tmp_path):
    return Graph(tmp_path, opset=23)


def test_normalisations(g):
    x, positive = g.input(2, 3, 4), g.normal(3) ** 2
    parameters = g.normal(3), g.normal(3), g.normal(3), positive
    g.check_both_modules(
        *g("LayerNormalization", x, g.normal(3, 4), g.normal(3, 4), axis=1, outputs=3),
        g("LayerNormalization", x, g.normal(4), axis=1),
        g("RMSNormalization", x, g.normal(2, 3, 4), axis=0),
        g("RMSNormalization", x, g.normal(4), axis=1),
        *g("BatchNormalization", x, *parameters, training_mode=1, outputs=3),
        g("LpNormalization", g("Relu", x), axis=0, p=1),
    )


def test_resizing(g):
    x, tensorflow = g.input(1, 2, 4, 6), {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    g.check_both_modules(
        g("Resize", x, "", "", [1, 2, 3, 4], **tensorflow),
        g("Resize", x, "", "", [7, 7], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
        g("Resize", x, "", np.float32([1, 2, 1, 2])),
    )


def test_transposed_convolutions_with_a_stated_size(g):
    x, weights, bias = g.input(1, 2, 3, 4), g.normal(2, 3, 3, 2), g.normal(3)
    forms = [{"output_shape": [6, 10]}, {"output_shape": [8, 12]}, {"auto_pad": "SAME_LOWER"}]
    g.check_both_modules(
        *(g("ConvTranspose", x, weights, bias, strides=[2, 3], **form) for form in forms),
        g("Conv", x, g.normal(1, 2, 2, 3), strides=[2, 3], auto_pad="SAME_LOWER"),
    )


def test_cutting_padding_and_empty_tensors(g):
    x = g.input(3, 7)
    nothing = g("Slice", x, [2], [2], [1])
    g.check_both_modules(
        g("Gather", x, [-1, 0], axis=-1),
        *g("Split", x, num_outputs=3, axis=1, outputs=3),
        *g("Split", x, [0, 3], outputs=2),
        g("Slice", x, [-9], [-99], [1], [-1]),
        g("Pad", x, [-4, 2], 5.0, [0]),
        g("Pad", x, [1, -2, 0, 6], mode="wrap"),
        g("Pad", x, [1, 0, 0, 1], g("ReduceMin", x, keepdims=0)),
        g("Concat", nothing, x, axis=1),
        g("ReduceSum", nothing, [1]),
        g("SequenceAt", g("SplitToSequence", x, np.int64(5), axis=1), np.int64(-1)),
    )


def test_a_saved_library_may_give_an_empty_tensor(g):
    program = g.program(g("Slice", g.input(3, 7), [2], [2], [1]))
    TvmBackend().save(program, g.path.with_suffix(".so"))
    with TvmBackend().open_saved(program, g.path.with_suffix(".so")) as run:
        assert run(g.feeds)[0].shape == (3, 0)


def test_sizes_that_come_at_run_time(g):
    x = g.input(3, 1)
    found = g("Shape", g("NonZero", g("Relu", x)))
    expanded = g("Expand", x, g.input(name="shape", values=np.int64([2, 1, 4])))
    g.check(expanded, found, g("Gather", found, np.int64(1)), g("Compress", x, [True, False, True]))


def test_infinities_and_reductions_over_no_axes(g):
    x = g.input(values=np.float32([[-np.inf, -np.inf], [np.inf, -2], [-3.4028235e38, -np.inf]]))
    g.check_both_modules(
        g("ReduceMax", x, [1]),
        g("Max", x, x),
        g("ReduceLogSumExp", x, [1]),
        g("ReduceL1", x, noop_with_empty_axes=1),
        g("Cast", g("IsInf", x, detect_positive=0), to=TensorProto.FLOAT),
    )


def test_attention_with_a_mask_that_hides_a_whole_row(g):
    mask = g.input(name="mask", values=np.tri(3, 5, -1, bool))
    query, key = g.input(1, 4, 3, 8), g.input(1, 2, 5, 8, name="key")
    g.check_both_modules(g("Attention", query, key, g.normal(1, 2, 5, 4), mask))


def test_suppression_keeps_as_many_boxes_as_the_data_says(g):
    corners = [[0, 0, 1, 1], [1, 1.1, 0, 0.1], [0, -0.1, 1, 0.9], [0, 10, 1, 11], [0, 10.1, 1, 11]]
    boxes = g.input(name="boxes", values=np.float32([[*corners, [0, 10, 1, 11.1]]]))
    scores = g.input(values=np.float32([[[0.9, 0.75, 0.6, -0.5, -0.5, -0.7]]]))
    least = g.input(name="least", values=np.float32([-1]))
    kept = g("NonMaxSuppression", boxes, scores, [2**63 - 1], np.float32([0.5]), least)
    centred = g("NonMaxSuppression", boxes, scores, [3], np.float32([0.1]), center_point_box=1)
    chosen = g("Gather", boxes, g("Gather", kept, np.int64(2), axis=1), axis=1)
    with TvmBackend().open(g.program(kept, centred, g("Mul", chosen, 2.0)), threads=1) as run:
        assert run(g.feeds)[0].tolist() == [[0, 0, 0], [0, 0, 3]]
        for threshold in (-1, 0, 1):
            feeds = {**g.feeds, least: np.float32([threshold])}
            g.assert_close(run(feeds), g.expected(feeds))


LOOP = """body (int64 turn, bool go, float[N, 4] a) => (bool on, float[N, 4] b, float[4] row) {
    on = %s
    b = Tanh(a)
    row = Gather(x, turn)
}"""
SCAN = "body (float[3] a, float[3] b) => (float[3] c, float[3] d) { c = Add(a, b) d = Neg(c) }"


def test_loops_of_a_fixed_length_are_written_out(g):
    x, body = g.input(3, 4), parser.parse_graph(LOOP % "Identity(go)")
    course = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    scan = {"body": parser.parse_graph(SCAN), "num_scan_inputs": 1, **course}
    g.check(
        *g("Loop", np.int64(2), True, x, body=body, outputs=2),
        *g("Scan", g.normal(3), x, outputs=2, **scan),
    )


def test_a_loop_that_the_data_ends_is_refused(g):
    body = parser.parse_graph(LOOP % "Identity(again)")
    g.input(name="again", values=np.array(True))
    outputs = g("Loop", np.int64(2), True, g.input(3, 4), body=body, outputs=2)
    with pytest.raises(BackendError, match=r"Loop node .* the data decides"):
        TvmBackend().open(g.program(*outputs), threads=1)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda g, x: [g("IsInf", x, detect_negative=0)], "IsInf .* detect_negative=0 is not"),
        (
            lambda g, x: g("LayerNormalization", x, g.normal(4), outputs=2),
            "LayerNormalization .* its output 'LayerNormalization:0/1' is not supported",
        ),
        (
            lambda g, x: [g("Relu", g("RMSNormalization", x, g.normal(2, 4), axis=0))],
            "cannot compile RMSNormalization",
        ),
    ],
)
def test_what_tvm_passes_over_or_fails_on_is_named(g, monkeypatch, node, message):
    monkeypatch.setattr(preparation, "_RULES", ())
    program = g.program(*node(g, g.input(2, 4)))
    with pytest.raises(BackendError, match=message):
        TvmBackend().open(program, threads=1)
