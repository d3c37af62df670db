"""How a model that gives logits for a vocabulary is refined and judged."""

import numpy as np
import onnx
import pytest

import calib
from calib.calibration.judge import MOST_DIVERGENCE
from calib.calibration.next_tokens import NextTokens
from calib.graph.outputs import witnesses
from tests.graphs import normal, run, sqnr
from tests.language import WIDTH, WORDS, divergence, language_model, text, texts

FRESH = text(8, seed=99)


def fresh_divergence(model, calibration):
    with calib.quantize(model, calibration).open() as quantized:
        return divergence(run(model, *FRESH)[0], quantized(FRESH)[0])


def sharpened(model, factor):
    """Its SQNR stays the same, but the same errors move its probabilities further."""
    gamma = next(each for each in model.graph.initializer if each.name == "gamma")
    sharper = onnx.numpy_helper.to_array(gamma) * np.float32(factor)
    gamma.CopyFrom(onnx.numpy_helper.from_array(sharper, "gamma"))
    return model


def test_only_the_logits_are_judged_and_layers_start_from_dynamic_scales():
    model = calib.load_model(language_model())
    assert [(x.tensor, x.of_tokens) for x in witnesses(model.onnx.graph)] == [("logits", True)]
    calibration = calib.calibrate(model, texts())
    for backend in ("onnxruntime", "openvino", "tvm"):
        plan = calibration.plan(model, backend)
        assert set(plan.formats.values()) == {"w8a8-dynamic"}
        assert plan.sqnr_db > 18
    assert set(calibration.plan(model, "tensorrt").formats.values()) == {"w8a8"}


def test_next_tokens_are_kept_by_default_and_a_floor_that_is_given_replaces_that():
    model = sharpened(language_model(), 30)
    by_floor = calib.calibrate(model, texts(), min_sqnr_db=18)
    assert set(by_floor.plan(model).formats.values()) == {"w8a8-dynamic"}
    assert fresh_divergence(model, by_floor) > 1.5 * MOST_DIVERGENCE
    default = calib.calibrate(model, texts())
    assert fresh_divergence(model, default) < 1.5 * MOST_DIVERGENCE
    assert "to keep the next tokens" in str(default.plan(model))


def test_a_loud_mean_goes_into_a_bias_and_the_table_stays_tied(tmp_path):
    model = language_model(loudness=20, offset=150)
    calib.calibrate(model, texts(), formats="w8a8-dynamic").save(tmp_path / "file")
    refined = calib.Calibration.load(tmp_path / "file")
    refined.adjusted(model).save(tmp_path / "adjusted.onnx")
    assert sqnr(run(model, *FRESH)[0], run(tmp_path / "adjusted.onnx", *FRESH)[0]) > 80
    assert max(map(abs, refined.ranges["last_centred"])) < 50
    assert refined.plan(model).tables["embed"].tied_to == "head"
    with pytest.warns(calib.CalibWarning, match="the floor is"):
        plain = calib.calibrate(model, texts(), formats="w8a8-dynamic", refine="none")
    assert fresh_divergence(model, refined) < fresh_divergence(model, plain) / 10


def test_the_best_refinement_compensates_its_layers_too():
    model = language_model()
    best = calib.calibrate(model, texts(), refine="best", formats="w8")
    rounded = best.adjustments.rounded(calib.formats.format.INT8_WEIGHTS)
    assert {name for name, x in rounded.items() if x.integers is not None} >= {"up", "head"}
    assert fresh_divergence(model, best) < MOST_DIVERGENCE / 10


def test_steps_do_not_crowd_out_the_prompts_that_are_set_aside():
    step = {"input_ids": np.array([[3]]), "past": normal(1, 5, WIDTH)}
    data = [each for prompt in texts(4) for each in (step, prompt, step, step)]
    assert calib.calibrate(language_model(), data, formats="w8").findings.samples == 4


def test_divergence_leaves_out_padding_and_words_that_are_ruled_out():
    wanted = normal(2, 5, WORDS, scale=3)
    got = wanted + normal(2, 5, WORDS, seed=1, scale=0.2) + 7
    expected = divergence(wanted[:, 1:, 1:], got[:, 1:, 1:])
    wanted[:, 0], wanted[..., 0], got[:, 0] = -np.inf, -1e9, np.nan
    sums = NextTokens()
    sums.add(got, wanted)
    assert (sums.tokens, sums.divergence) == (8, pytest.approx(expected, rel=1e-3))
    assert sums.centred.value == pytest.approx(23.5, abs=0.5)
