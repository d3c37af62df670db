"""4-bit weights: what each part of their refinement gains, on data that it has not seen."""

import tracemalloc

import numpy as np
import pytest

import calib
from calib.formats import Encoding, Format
from calib.refine.blocks import search_scales
from calib.refine.drift import Moments
from tests.graphs import normal, parse, run, sqnr
from tests.language import divergence, language_model, text, texts
from tests.refine.models import correlated, operators, uneven_transformer, written

pytestmark = pytest.mark.filterwarnings("ignore:the floor is")


def two_layers(width=80):
    """The last block of its first layer is short, and the second has its outputs first."""
    return parse(
        f"""(float[N, {width}] x) => (float[N, 24] y) {{
            [first] a = MatMul(x, w1)
            b = Relu(a)
            [second] y = Gemm<transB = 1>(b, w2, b2)
        }}""",
        w1=(width, 64),
        w2=(24, 64),
        b2=(24,),
    )


def fresh_sqnr(model, calibration, x, backend="onnxruntime"):
    with calib.quantize(model, calibration, backend).open() as quantized:
        return sqnr(run(model, x)[0], quantized([x])[0])


@pytest.mark.parametrize("format", ["w4", "w4a8", "w4:16"])
def test_the_default_is_far_better_than_plain_rounding(format):
    model, x, fresh = two_layers(), correlated(512, 80), correlated(64, 80, seed=5)
    refined, plain = (calib.calibrate(model, x, formats=format, refine=r) for r in ("fast", "none"))
    assert fresh_sqnr(model, refined, fresh) > fresh_sqnr(model, plain, fresh) + 10


@pytest.mark.parametrize("has_bias", [False, True])
def test_weights_are_fitted_to_undo_a_drift_of_their_input(has_bias):
    exact, weights = 2 + normal(4096, 16), normal(16, 8)
    drifted = exact @ (np.eye(16, dtype=np.float32) + normal(16, 16, scale=0.05))
    moments, order = Moments(16), np.arange(16)[::-1]
    for rows in np.split(np.arange(4096), 4):
        moments.add(exact[rows], drifted[rows])
    factor = np.linalg.cholesky(moments.covariance(has_bias)[np.ix_(order, order)])
    fitted = weights + moments.correction(weights, has_bias, order, factor)
    bias = has_bias * ((moments.mean + moments.mean_drift) @ weights - moments.mean @ fitted)
    wanted = exact @ weights
    assert sqnr(wanted, drifted @ fitted + bias) > sqnr(wanted, drifted @ weights) + 25


def test_gains_go_into_the_norm_before_and_change_no_float_output(tmp_path):
    model, x, fresh = uneven_transformer(), normal(16, 8, 32), normal(8, 8, 32, seed=1)
    scaled = calib.calibrate(model, x, formats="w4", refine="activation-scaling")
    scaled.adjusted(model).save(tmp_path / "adjusted.onnx")
    assert sqnr(run(model, fresh)[0], run(tmp_path / "adjusted.onnx", fresh)[0]) > 100
    # The second norm has another reader, so its gains alone take a Mul.
    assert operators(written(model, scaled, formats="w4")).count("Mul") == 1
    plain = calib.calibrate(model, x, formats="w4", refine="none")
    assert fresh_sqnr(model, scaled, fresh) > fresh_sqnr(model, plain, fresh) + 4


def test_a_language_model_diverges_less_than_half_as_much():
    model, fresh, found = language_model(loudness=10), text(8, seed=99), []
    for refine in ("fast", "none"):
        calibration = calib.calibrate(model, texts(), formats="w4a8", refine=refine)
        assert calibration.plan(model).tables["embed"].tied_to == "head"
        with calib.quantize(model, calibration).open() as quantized:
            found.append(divergence(run(model, *fresh)[0], quantized(fresh)[0]))
    assert found[0] < found[1] / 2


def test_the_file_holds_half_a_byte_a_weight_and_gives_the_same_model(tmp_path):
    model = two_layers(width=81)
    made = calib.calibrate(model, correlated(64, 81), formats="w4a8")
    made.save(tmp_path / "file")
    with np.load(tmp_path / "file") as members:
        assert members["block_32_roundings/0/nibbles"].nbytes == 81 * 64 / 2
    for name, each in {"made": made, "loaded": calib.Calibration.load(tmp_path / "file")}.items():
        calib.quantize(model, each).save(tmp_path / name)
    assert (tmp_path / "made").read_bytes() == (tmp_path / "loaded").read_bytes()


def test_tensorrt_gets_a_rounding_of_its_own_with_positive_scales():
    model, x, fresh = two_layers(64), correlated(512, 64), correlated(64, 64, seed=5)
    found = []
    for refine in ("fast", "none"):
        proto = written(
            model, calib.calibrate(model, x, formats="w4", refine=refine), "tensorrt", "w4"
        )
        found.append(sqnr(run(model, fresh)[0], run(proto, fresh)[0]))
    assert found[0] > found[1] + 10


@pytest.mark.parametrize("positive", [False, True])
def test_searched_scales_beat_the_largest_weights(positive):
    format, block = Format("int4", block_size=32, positive_scales=positive), normal(32, 500)
    block[:, 0] = 0
    scales = search_scales(block, np.ones(32, np.float32), format)
    assert (scales > 0).all() if positive else (scales < 0).any() and scales.all()
    searched, plain = Encoding(format, scales[None], 0, 0), Encoding.of_weights(format, block, 1)
    gain = np.subtract(*(sqnr(block, x.restore(x.round(block))) for x in (searched, plain)))
    assert gain > 0.3


def test_one_sample_and_a_dead_channel_are_no_worse_than_plain_rounding():
    model, x, fresh = two_layers(), normal(1, 80), normal(64, 80, seed=5)
    x[:, :3] = 0
    refined, plain = (calib.calibrate(model, x, formats="w4", refine=r) for r in ("fast", "none"))
    assert fresh_sqnr(model, refined, fresh) > fresh_sqnr(model, plain, fresh) - 1


def test_no_second_copy_of_the_weights_is_ever_held():
    depth, width = 16, 256
    nodes = [
        f"n{n} = LayerNormalization(x{n}, gamma) x{n + 1} = MatMul(n{n}, w{n})"
        for n in range(depth)
    ]
    weights = {f"w{n}": (width, width) for n in range(depth)}
    gamma = np.float32([30] * 4 + [1] * (width - 4))
    signature = f"(float[N, {width}] x0) => (float[N, {width}] x{depth})"
    model = calib.load_model(parse(f"{signature} {{ {' '.join(nodes)} }}", gamma=gamma, **weights))
    calibration = calib.calibrate(
        model, normal(64, width), formats="w4a8", refine="activation-scaling"
    )
    tracemalloc.start()
    plan = calibration.plan(model)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(calibration.adjustments.rescalings) >= len(plan.layers) == depth
    assert peak < 4 * depth * width**2 / 2


def test_padded_tokens_shape_no_weight():
    model = parse(
        """(float[N, T, 32] x, float[N, T] mask) => (float[N, 8] y) {
            [first] a = MatMul(x, w1)
            column = Unsqueeze(mask, two)
            shown = Mul(a, column)
            pooled = ReduceSum<keepdims = 0>(shown, one)
            [second] y = MatMul(pooled, w2)
        }""",
        w1=(32, 32),
        w2=(32, 8),
        one=np.int64([1]),
        two=np.int64([2]),
    )
    x, mask = correlated(16, 12, 32), np.float32(np.arange(12) < np.arange(16)[:, None] % 8 + 4)
    found = []
    for filling in (0, 50):
        data = {"x": np.where(mask[..., None], x, filling * normal(16, 12, 32)), "mask": mask}
        calibration = calib.calibrate(model, data, formats={"first": "w4a8", "second": "float"})
        [rounding] = calibration.adjustments.rounded(Format("int4", block_size=32)).values()
        found.append(rounding.integers)
    np.testing.assert_array_equal(*found)
