"""What every backend must do, on the models that have broken other tools.

Models get the default refinement, and run from the saved file in a plain runtime.
"""

import numpy as np
import pytest

import calib
from tests.backends.checks import assert_close, one_layer, quantized_run, saved_run
from tests.graphs import normal, parse, run, small_resnet, sqnr


def test_a_residual_network_in_every_scheme(backend):
    x = normal(4, 3, 12, 12)
    for scheme in backend.schemes:
        quantized = assert_close(backend, small_resnet(), x, scheme=scheme)
        assert (quantized.float_ops, quantized.integer_share) == ({}, 1)


def test_a_runner_takes_other_batch_sizes_and_checks_its_inputs(backend):
    model, x = small_resnet(), normal(4, 3, 12, 12)
    with calib.quantize(model, calib.calibrate(model, x), backend).open() as runner:
        [four], [one] = runner([x]), runner({"x": x[:1].astype(np.float64)})
        np.testing.assert_allclose(one, four[:1], atol=1e-5)
        with pytest.raises(calib.DataError, match="NHWC"):
            runner([x.transpose(0, 2, 3, 1)])


def test_the_saved_file_gives_in_a_fresh_process_what_open_gave(backend):
    model = parse(
        "(float[4, 32] x) => (float[4, 8] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }",
        w=(32, 32),
        v=(32, 8),
    )
    x = normal(4, 32)
    quantized = calib.quantize(model, calib.calibrate(model, normal(64, 32, seed=1)), backend)
    with quantized.open() as runner:
        [opened] = runner([x])
    [deployed] = saved_run(quantized, backend, x, fresh_process=True)
    np.testing.assert_allclose(deployed, opened, atol=1e-6)
    assert sqnr(run(model, x)[0], deployed) > 32


@pytest.mark.parametrize("between", ["Relu(a)", "MaxPool<kernel_shape = [1, 1]>(a)"])
def test_an_excluded_layer_keeps_its_exact_weights(backend, between):
    """One scale for all of its weights would leave nothing of those that matter."""
    first, middle = normal(8, 8, 1, 1), normal(8, 8, 3, 3)
    first[0], middle[:, 0] = 0, middle[:, 0] * 200
    model = parse(
        f"""(float[4, 8, 8, 8] x) => (float[4, 8, 6, 6] y) {{
            a = Conv(x, first)
            b = {between}
            [middle] c = Conv(b, middle)
            d = Relu(c)
            y = Conv(d, last)
        }}""",
        first=first,
        middle=middle,
        last=(8, 8, 1, 1),
    )
    quantized = assert_close(backend, model, normal(4, 8, 8, 8), decibels=30, exclude="middle")
    assert quantized.float_ops["middle"] == "it was excluded"


@pytest.mark.parametrize("target", ["AVX2", "vnni", ""])
def test_an_unknown_target_is_refused(backend, target):
    model = one_layer("MatMul", (1, 4), (4, 4))
    with pytest.raises(calib.OptionError, match=f"unknown target {target!r} for {backend.name}"):
        calib.quantize(model, calib.calibrate(model, normal(1, 4)), backend, target=target)


def test_the_calibrated_range_is_the_one_used(backend):
    model = one_layer("MatMul", (1, 4), np.eye(4, dtype=np.float32))
    x = np.float32([[0.5, 1.5, 2.5, -0.5]])
    options = {"calibrator": calib.Global(127), "scheme": "symmetric", "refine": "none"}
    np.testing.assert_allclose(
        quantized_run(backend, model, x, **options)[1][0], [[0, 2, 2, 0]], atol=1e-5
    )


@pytest.mark.parametrize(
    ("op", "x", "w"),
    [
        ("Conv", (1, 64, 4, 4), (16, 64, 3, 3)),
        ("Conv", (1, 64, 6), (16, 64, 3)),
        ("MatMul", (4, 64), (64, 16)),
    ],
)
def test_sums_do_not_saturate(backend, op, x, w):
    model = one_layer(op, x, np.ones(w, np.float32))
    assert_close(backend, model, np.ones(x, np.float32), decibels=60)


@pytest.mark.parametrize(
    ("op", "x", "w", "attributes"),
    [
        ("Conv", (2, 6, 9, 7), (9, 2, 3, 3), "<group = 3, strides = [2, 1]>"),
        ("Conv", (2, 5, 9, 7), (5, 1, 3, 3), "<group = 5, pads = [1, 0, 1, 2]>"),
        ("Conv", (1, 3, 9, 9), (4, 3, 3, 2), "<dilations = [2, 3]>"),
        ("Conv", (1, 3, 8, 7), (4, 3, 3, 3), '<auto_pad = "SAME_UPPER", strides = [2, 2]>'),
        ("Conv", (2, 3, 11), (7, 3, 3), ""),
        ("Conv", (1, 2, 4, 4, 4), (3, 2, 2, 2, 2), ""),
        ("ConvTranspose", (1, 3, 5, 5), (3, 8, 2, 2), "<strides = [2, 2]>"),
        ("ConvTranspose", (1, 4, 5, 5), (4, 4, 3, 3), ""),
        ("ConvTranspose", (1, 4, 5, 5), (4, 3, 3, 3), "<group = 2>"),
    ],
)
def test_kinds_of_convolution_with_unequal_channels(backend, op, x, w, attributes):
    axis = int(op == "ConvTranspose")
    gains = np.geomspace(0.2, 1, w[axis], dtype=np.float32).reshape(-1, *[1] * (len(w) - axis - 1))
    free = ", ".join("?" * len(x))
    model = parse(
        f"""(float{list(x)} x, float[1, 4] v) => (float[{free}] y, float[1, 4] z) {{
            y = {op}{attributes}(x, w)
            z = MatMul(v, u)
        }}""",
        w=normal(*w) * gains,
        u=(4, 4),
    )
    assert_close(backend, model, normal(*x), normal(1, 4))


def test_shared_weights_with_inputs_far_apart(backend):
    model = parse(
        """(float[2, 3, 6, 6] a, float[2, 3, 6, 6] b)
        => (float[2, 4, 4, 4] y, float[2, 4, 4, 4] z) {
            y = Conv(a, w, bias)
            z = Conv(b, w, bias)
        }""",
        w=(4, 3, 3, 3),
        bias=(4,),
    )
    assert_close(backend, model, normal(2, 3, 6, 6), normal(2, 3, 6, 6, seed=1, scale=100))


def test_one_weight_read_along_both_axes(backend):
    model = parse(
        """(float[8, 6] x) => (float[8, 6] y, float[8, 6] z) {
            y = Gemm(x, w)
            z = Gemm<transB = 1>(x, w)
        }""",
        w=normal(6, 6) * np.float32([1, 1, 1, 1, 1, 30]),
    )
    assert_close(backend, model, normal(8, 6))


@pytest.mark.parametrize(
    ("op", "x", "w", "bias"),
    [("Conv", (2, 3, 4, 4), (2, 3, 1, 1), [5, 0]), ("Gemm<transB = 1>", (2, 3), (2, 3), [[5, 0]])],
)
def test_a_large_bias_on_tiny_weights_survives(backend, op, x, w, bias):
    weights = normal(*w)
    weights[0] = 1e-7
    text = f"(float{list(x)} x) => (float[{', '.join('?' * len(x))}] y) {{ y = {op}(x, w, b) }}"
    _, [y] = quantized_run(backend, parse(text, w=weights, b=np.float32(bias)), normal(*x))
    np.testing.assert_allclose(y[:, 0], 5, atol=0.05)


def test_a_dead_tensor_and_a_zero_channel(backend):
    weights = normal(4, 4)
    weights[:, 0] = 0
    model = parse(
        """(float[4, 4] x) => (float[4, 4] y) {
            a = Gemm(x, w, low)
            dead = Relu(a)
            y = Gemm(dead, w, b)
        }""",
        w=weights,
        low=np.full(4, -99, np.float32),
        b=(4,),
    )
    with pytest.warns(calib.CalibWarning, match="'dead' was zero"):
        assert_close(backend, model, normal(4, 4), decibels=50)


@pytest.mark.parametrize("clamp", ["Relu(a)", "Clip(a, zero, six)"])
def test_clamps_survive_a_grid_that_is_wider(backend, clamp):
    model = parse(
        f"""(float[1, 2, 8, 8] x) => (float[1, 2, 8, 8] y) {{
            a = Conv(x, w)
            b = {clamp}
            y = Conv(b, w)
        }}""",
        w=np.eye(2, dtype=np.float32).reshape(2, 2, 1, 1),
        zero=np.float32(0),
        six=np.float32(6),
    )
    for scheme in backend.schemes:
        x = normal(1, 2, 8, 8, scale=5)
        assert_close(backend, model, x, calibrator=calib.Global(20), scheme=scheme)


@pytest.mark.parametrize("masked", [-np.inf, -3.4e38, -1e4])
def test_attention_masks_stay_float(backend, masked):
    model = parse(
        """(float[2, 5, 8] x, float[2, 1, 5] mask) => (float[2, 5, 8] y) {
            q = MatMul(x, wq)
            k = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(q, k)
            [masking] logits = Add(scores, mask)
            [softmax] weights = Softmax(logits)
            mixed = MatMul(weights, x)
            y = MatMul(mixed, wo)
        }""",
        wq=normal(8, 8, scale=0.1),
        wo=(8, 8),
    )
    mask = np.zeros((2, 1, 5), np.float32)
    mask[0, :, 3:] = masked
    quantized = assert_close(backend, model, normal(2, 5, 8), mask)
    assert {"masking", "softmax"} <= set(quantized.float_ops)
    assert quantized.integer_share == 1


def test_a_detection_head_keeps_its_scores(backend):
    model = parse(
        """(float[1, 4, 6, 6] x) => (float[1, 8, 6, 6] y) {
            a = Conv(x, w1)
            b = Conv(x, w2)
            unit = Sigmoid(a)
            boxes = Mul(unit, size)
            scores = Sigmoid(b)
            y = Concat<axis = 1>(boxes, scores)
        }""",
        w1=(4, 4, 1, 1),
        w2=(4, 4, 1, 1),
        size=np.float32(640),
    )
    x = normal(1, 4, 6, 6)
    _, [y] = quantized_run(backend, model, x)
    np.testing.assert_allclose(y[:, 4:], run(model, x)[0][:, 4:], atol=0.02)


def test_concatenated_and_pooled_branches(backend):
    model = parse(
        """(float[2, 4, 6, 6] x) => (float[2, 3, 3, 3] y) {
            a = Conv(x, w1)
            b = Concat<axis = 1>(a, x)
            c = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            y = Conv(c, w2)
        }""",
        w1=(5, 4, 1, 1),
        w2=(3, 9, 1, 1),
    )
    assert assert_close(backend, model, normal(2, 4, 6, 6), decibels=25).float_ops == {}


@pytest.mark.parametrize("size", [55_000, 1e-6])
def test_half_precision_at_both_ends(backend, size):
    model = parse(
        "(float16[4, 4] x) => (float16[4, 4] y) { y = MatMul(x, w) }",
        w=np.eye(4, dtype=np.float16)[::-1].copy(),
    )
    assert_close(backend, model, (np.linspace(-size, size, 16).reshape(4, 4)).astype(np.float16))


def test_odd_names_stay_as_they_are(backend):
    model = small_resnet()
    names = {"x": "input:0", "a": "a: b", "b": "/x/y", "c": "<b>", "e": "=1+1", "y": "[red]"}
    names |= {"d": "input:0_scale", "w2": "input:0_quantized", "h": "stem_weight_scale"}
    for item in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        item.name = names.get(item.name, item.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    assert_close(backend, model, normal(2, 3, 12, 12))


def test_nothing_to_quantize_is_said_plainly(backend):
    model = parse("(float[1, 4] x) => (float[1, 4] y) { y = Tanh(x) }")
    with pytest.raises(calib.ModelError, match="nothing to quantize"):
        quantized_run(backend, model, normal(1, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "affine"}, "cannot run the scheme"),
        ({"shapes": {"xx": (1, 3, 12, 12)}}, "nearest are 'x'"),
        ({"shapes": {"x": (1, 3, 9, 9)}}, "does not fit"),
        ({"shapes": {"x": [(4, 3, 12, 12), (1, 3, 12, 12), (2, 3, 12, 12)]}}, "rising"),
    ],
)
def test_bad_options_are_explained(backend, options, message):
    calibration = calib.calibrate(small_resnet(), normal(2, 3, 12, 12))
    with pytest.raises(calib.OptionError, match=message):
        calib.quantize(small_resnet(), calibration, backend, **options)
