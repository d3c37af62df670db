"""The transcription task, on transcripts and CTC scores that are made up."""

import json

import numpy as np
import pytest

import calib
from tests.comparison.replayed import replayed

jiwer = pytest.importorskip("jiwer")

LETTERS = ["<pad>", "<unk>", "|", *"ehlo"]
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def sentences(count):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, random.integers(8, 20))) for _ in range(count)]


def misheard(texts, share, seed):
    """About this share of the words is replaced, dropped or doubled."""
    random = np.random.default_rng(seed)

    def heard(word):
        return random.choice(["um", "", f"{word} {word}"]) if random.random() < share else word

    return [" ".join(" ".join(map(heard, text.split())).split()) for text in texts]


def judged(wanted, got, labels=None, task="transcription", **options):
    outputs = ({"text": np.array(each)} for each in (wanted, got))
    return replayed({}, *outputs, task, labels, **options)[1]


def scores(*paths):
    """Frames that spell these, with _ for the blank."""
    tokens = [["_?|ehlo".index(each) for each in path] for path in paths]
    return {"logits": np.eye(len(LETTERS), dtype=np.float32)[tokens]}


def test_the_figures_are_jiwers_for_the_whole_corpus():
    truth = sentences(20)
    wanted = misheard(truth, 0.1, seed=1)
    got = misheard(wanted, 0.1, seed=2)
    row = judged(wanted, got, truth)
    assert row.metrics == pytest.approx(
        {
            "wer": jiwer.wer(truth, got),
            "cer": jiwer.cer(truth, got),
            "wer_vs_float": jiwer.wer(wanted, got),
            "cer_vs_float": jiwer.cer(wanted, got),
        }
    )
    assert row.drop == pytest.approx(jiwer.wer(truth, got) - jiwer.wer(truth, wanted))
    assert row.drop_interval[0] < row.drop < row.drop_interval[1]
    assert judged(wanted, got).drop == pytest.approx(jiwer.wer(wanted, got))


def test_case_and_punctuation_do_not_count_unless_asked_to():
    texts = ["Hello, World!", "It's fine"], ["hello  world", "it's fine."]
    assert judged(*texts, labels=["HELLO WORLD", "IT\u2019S - FINE"]).metrics["wer"] == 0
    assert judged(*texts, task=calib.task("transcription", normalize=str)).drop == 1


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("clips", [1, 4, 40])
def test_a_sound_model_passes_and_a_ruined_one_fails(clips, labelled):
    truth = sentences(clips)
    wanted, labels = misheard(truth, 0.1, seed=1), truth if labelled else None
    assert judged(wanted, misheard(wanted, 0.02, seed=2), labels).passed
    assert judged(wanted, misheard(wanted, 0.7, seed=2), labels).passed is False
    assert judged(wanted, [""] * clips, labels).passed is False
    assert judged(wanted, ["the " * 400, *wanted[1:]], labels).passed is False


@pytest.mark.parametrize(("float_errors", "passes"), [(0, False), (4, True)])
def test_hard_clips_allow_a_larger_rise(float_errors, passes):
    def heard(errors):
        return [" ".join(["um"] * errors + (2 * WORDS)[errors:])] * 5

    assert judged(heard(float_errors), heard(float_errors + 1), heard(0)).passed is passes


def test_a_float_model_that_is_mostly_wrong_is_held_to_its_own_transcript():
    truth = sentences(10)
    row = judged(misheard(truth, 0.9, seed=1), misheard(truth, 0.9, seed=2), truth)
    assert row.drop == row.metrics["wer_vs_float"]
    assert row.passed is False


def test_words_heard_in_silence_count_and_chinese_goes_by_characters():
    assert judged(["a b c d", ""], ["a b c d", "thank you"]).drop == 0.5
    assert judged(["今天天气很好我们去玩"], ["今天天气很好我门去玩"]).drop == 0.1


def test_the_harmed_clip_stands_out_with_its_texts():
    seen = []

    def watch(step, harms, examiner):
        seen.extend([harms.tolist(), examiner.view(step, 1)])

    judged(["A b.", "C d."], ["a b", "C e."], ["a b", "C D"], watch=watch)
    harms, view = seen
    assert harms == [0, 0.5]
    assert (view.reference.text, view.quantized.text, view.truth.text) == ("C d.", "C e.", "C D")


@pytest.mark.parametrize("form", ["list", "dict", "json", "lines", "numbered", "no blank"])
def test_ctc_merges_repeats_and_drops_blanks(form, tmp_path):
    ids = {token: number for number, token in reversed(list(enumerate(LETTERS)))}
    files = {"json": json.dumps(ids), "lines": "\r\n".join(LETTERS) + "\r\n"}
    files["numbered"] = "".join(f"{token} {number}\n" for token, number in ids.items())
    vocabulary = {"list": LETTERS, "dict": ids, "no blank": LETTERS[1:]}.get(form)
    if vocabulary is None:
        (vocabulary := tmp_path / f"vocab.{form}").write_text(files[form])
    task = calib.task("transcription", vocabulary=vocabulary, blank=0 if "no" in form else None)
    wanted, got = scores("hhel_lo|he?", "_oo_|_ho___"), scores("hhelllo|he_", "o_|||h_ooo_")
    reference, row = replayed({}, wanted, got, task, ["Hello, he!", "O ho"])
    assert reference.scores.metrics["wer"] == 0
    assert (row.metrics["wer"], row.metrics["cer"]) == (1 / 4, 1 / 12)


def test_ctc_stops_at_each_clips_length():
    wanted, got = (scores(x) | {"lengths": np.array([2])} for x in ("he|o", "he|l"))
    assert replayed({}, wanted, got, calib.task("transcription", vocabulary=LETTERS))[1].drop == 0


def test_a_users_decoder_makes_the_texts():
    def decoder(outputs):
        return [" ".join(map(str, row)) for row in outputs[0].argmax(axis=-1)]

    task = calib.task("transcription", decoder=decoder)
    assert replayed({}, scores("hello"), scores("hollo"), task)[1].drop == 0.2


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, None, r"a vocabulary, or a decoder.*'logits' float32 \[1, 5, 7\]"),
        ({"vocabulary": ["_", "a"]}, None, r"vocabulary's 2 tokens.*\[1, 5, 7\]"),
        ({"vocabulary": list("abcdefg")}, None, "give its id as `blank`"),
        ({"vocabulary": LETTERS}, [3], r"one text for each clip.*labels are int64 \[1\]"),
        ({"vocabulary": LETTERS}, ["goodbye"], "gets no word.*'helo'.*goodbye"),
        ({"decoder": lambda outputs: [1]}, None, r"from the decoder, which gave \[1\]"),
    ],
)
def test_what_does_not_fit_is_shown(options, labels, message):
    with pytest.raises(calib.CalibError, match=message):
        replayed(
            {}, scores("hello"), scores("hello"), calib.task("transcription", **options), labels
        )
