import numpy as np
import pytest

import calib
from calib.formats.format import INT8_WEIGHTS
from tests.graphs import normal, parse, small_resnet
from tests.refine.models import mobile_block, uneven_resnet, uneven_transformer

X = normal(12, 3, 8, 8)


@pytest.mark.parametrize(
    ("make", "x"), [(uneven_resnet, X), (uneven_transformer, normal(8, 6, 32)), (mobile_block, X)]
)
def test_a_stored_refinement_gives_the_same_model(make, x, tmp_path):
    refined = calib.calibrate(make(), x, refine="best")
    refined.save(tmp_path / "file")
    loaded = calib.Calibration.load(tmp_path / "file")
    assert loaded.refinements == refined.refinements != ()
    for name, calibration in {"made": refined, "loaded": loaded}.items():
        calib.quantize(make(), calibration, target="avx2").save(tmp_path / name)
    assert (tmp_path / "made").read_bytes() == (tmp_path / "loaded").read_bytes()


def test_refining_leaves_the_model_as_it_was(tmp_path):
    model = calib.load_model(uneven_resnet())
    model.save(tmp_path / "before")
    calib.quantize(model, calib.calibrate(model, X, refine="best"))
    model.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_an_addend_is_cut_where_the_relu_hides_it():
    model = parse(
        """(float[N, 1] a, float[N, 1] b) => (float[N, 1] y) {
            sum = Add(a, b)
            active = Relu(sum)
            y = MatMul(active, w)
        }""",
        w=(1, 1),
    )
    data = {"a": np.float32([[-50], [4]]), "b": np.float32([[-1], [3]])}
    ranges = calib.calibrate(model, data, calibrator="min-max", refine="downstream-ranges").ranges
    assert (ranges["a"], ranges["b"]) == ((-3, 4), (-1, 3))


def test_extremes_that_every_batch_has_reach_a_dense_layer_unclipped():
    model = parse("(float[N, 8] x) => (float[N, 2] y) { a = Neg(x) y = MatMul(a, w) }", w=(8, 2))
    x = np.ones((16, 8), np.float32)
    x[0, 0], x[8, 0] = -30, -50
    ranges = calib.calibrate(
        model, x, calibrator="percentile:90", refine="downstream-ranges"
    ).ranges
    assert ranges["a"][1] == 40
    assert ranges["x"][0] > 0


def test_a_pass_of_the_users_own_composes_with_a_preset():
    class Halve(calib.refine.Refinement):
        def refine(self, workspace):
            low, high = workspace.ranges["x"]
            workspace.ranges["x"] = (low / 2, high / 2)

    refined = calib.calibrate(uneven_resnet(), X, calibrator="min-max", refine=["fast", Halve()])
    assert refined.ranges["x"] == (X.min() / 2, X.max() / 2)
    assert refined.refinements[-1] == "Halve()"


@pytest.mark.parametrize(
    ("refine", "message"),
    [
        ("bets", "choose from none, fast, best"),
        ([3], "unknown refine=3"),
        (["bias-correction", "equalization"], "must come before"),
    ],
)
def test_bad_refinements_are_explained(refine, message):
    with pytest.raises(calib.OptionError, match=message):
        calib.calibrate(uneven_resnet(), X, refine=refine)


def test_padding_does_not_move_a_bias():
    x = normal(5, 3, 12, 12)
    free, fixed = (
        calib.calibrate(small_resnet(batch), x, refine="bias-correction") for batch in "N4"
    )
    for name, rounding in free.adjustments.roundings[INT8_WEIGHTS].items():
        shift = fixed.adjustments.roundings[INT8_WEIGHTS][name].bias_shift
        np.testing.assert_allclose(shift, rounding.bias_shift, atol=1e-6)


def test_a_vector_as_long_as_the_fixed_batch_is_not_taken_for_samples():
    model = parse(
        """(float[8, 8] x) => (float[4] y) {
            mean = ReduceMean<axes = [0], keepdims = 0>(x)
            y = MatMul(mean, w)
        }""",
        w=(8, 4),
    )
    assert calib.calibrate(model, normal(11, 8), refine="best").adjustments.roundings[INT8_WEIGHTS]
