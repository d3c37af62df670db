"""The language task, on logits that are made up."""

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import calib
from tests.comparison.replayed import replayed
from tests.graphs import normal

TEXTS, LENGTH, WORDS = 8, 12, 50
TOKENS = np.random.default_rng(0).integers(1, WORDS, (TEXTS, LENGTH))
LOGITS = normal(TEXTS, LENGTH, WORDS, scale=3)
NOISE = normal(TEXTS, LENGTH, WORDS, seed=1)
SOUND = LOGITS + 0.2 * NOISE
REAL = np.arange(LENGTH) < np.arange(4, 4 + TEXTS)[:, None]


def judged(got=SOUND, wanted=LOGITS, inputs=None, task="language", **options):
    inputs = inputs or {"input_ids": TOKENS}
    return replayed(inputs, {"logits": wanted}, {"logits": got}, task, **options)[1]


def by_definition(real):
    before, after = (softmax(each.astype(float), axis=-1) for each in (LOGITS, SOUND))
    chances = np.take_along_axis(after[:, :-1], TOKENS[:, 1:, None], axis=-1)[..., 0]
    return {
        "kl_divergence": rel_entr(before, after).sum(axis=-1)[real].mean(),
        "next_token_agreement": (before.argmax(-1) == after.argmax(-1))[real].mean(),
        "perplexity": np.exp(-np.log(chances[real[:, :-1] & real[:, 1:]]).mean()),
    }


@pytest.mark.parametrize("real", [REAL, REAL[:, ::-1]], ids=["right", "left"])
@pytest.mark.parametrize("masked", [True, False])
def test_the_figures_follow_their_definitions_and_leave_out_padding(real, masked):
    inputs = {"input_ids": TOKENS * real} | ({"attention_mask": real * 1} if masked else {})
    task = calib.task("language", pad_token=None if masked else 0)
    row = judged(np.where(real[..., None], SOUND, NOISE), inputs=inputs, task=task)
    assert row.metrics == pytest.approx(by_definition(real), rel=1e-4)
    assert row.drop_interval[0] < row.drop == row.metrics["kl_divergence"] < row.drop_interval[1]


def test_labels_may_be_the_inputs_or_the_next_tokens():
    shifted = np.pad(TOKENS[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    wanted = by_definition(np.ones_like(REAL))
    for labels in (None, TOKENS, shifted):
        assert judged(labels=labels).metrics == pytest.approx(wanted, rel=1e-4)


def test_probabilities_count_as_their_logits_and_a_constant_as_nothing():
    wanted = pytest.approx(judged().metrics, rel=1e-3)
    assert judged(softmax(SOUND, axis=-1), softmax(LOGITS, axis=-1)).metrics == wanted
    assert judged(SOUND - 50).metrics == wanted


@pytest.mark.parametrize("texts", [1, 2, TEXTS])
@pytest.mark.parametrize("sharpness", [1, 0.03], ids=["trained", "indifferent"])
def test_a_sound_model_passes_and_a_ruined_one_fails(texts, sharpness):
    def passes(got):
        wanted, inputs = sharpness * LOGITS[:texts], {"input_ids": TOKENS[:texts]}
        return judged(sharpness * got[:texts], wanted, inputs).passed

    assert passes(SOUND)
    assert passes(LOGITS + 3 * NOISE) is False
    assert passes(0 * LOGITS) is False


def test_the_task_is_evident_and_a_cache_has_no_say():
    wanted = {"logits": LOGITS, "present.0.key": normal(TEXTS, 2, LENGTH, 4)}
    got = {"logits": SOUND, "present.0.key": normal(TEXTS, 2, LENGTH, 4, seed=1)}
    reference, row = replayed({"input_ids": TOKENS}, wanted, got)
    assert reference.task_name == "language"
    assert row.passed
    assert list(row.output_sqnr_db) == ["logits"]


@pytest.mark.parametrize(("name", "width"), [("logits", 9), ("last_hidden_state", WORDS)])
def test_a_tagger_or_an_encoder_is_no_language_model(name, width):
    outputs = {name: LOGITS[..., :width]}
    assert replayed({"input_ids": TOKENS}, outputs, outputs)[0].task_name != "language"


def test_a_masked_model_has_a_perplexity_only_where_it_has_labels():
    echo = LOGITS + 20 * np.eye(WORDS, dtype=np.float32)[TOKENS]
    assert "perplexity" not in judged(echo, echo).metrics
    labels = np.where(REAL, -100, TOKENS)
    assert judged(echo, echo, labels=labels).metrics["perplexity"] == pytest.approx(1, abs=0.01)


def test_the_harmed_text_stands_out_with_its_tokens():
    got, seen = SOUND.copy(), []
    got[1] = NOISE[1]
    judged(got, batch=TEXTS, watch=lambda step, harms, by: seen.extend([harms, by.view(step, 1)]))
    harms, view = seen
    assert harms.argmax() == 1
    assert view.quantized.tokens == list(map(str, NOISE[1].argmax(axis=-1)))
    assert view.truth.tokens[:-1] == list(map(str, TOKENS[1, 1:]))


def test_what_does_not_fit_is_shown():
    with pytest.raises(calib.DataError, match=r"token ids.*'logits' float32 \[3, 12, 5\]"):
        judged(LOGITS[..., :5], LOGITS[..., :5])
    with pytest.raises(calib.DataError, match=r"\[3, 12, 50\], and the labels are int64 \[3\]"):
        judged(labels=np.arange(TEXTS))
