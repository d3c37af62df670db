"""Hugging Face models are judged by the task that their class shows."""

import dataclasses
import json

import numpy as np
import pytest
import soundfile
import transformers

import calib
from calib.huggingface import feeds
from calib.huggingface.card import Card
from calib.huggingface.samples import read_samples
from calib.huggingface.truth import with_truth
from tests.huggingface import tiny

QUICK = {"backends": ["onnxruntime"], "warmup": 0, "iterations": 1, "repetitions": 1, "threads": 1}
TEXTS = tiny.texts(4, seed=1)


def ruined(calibration):
    """Its ranges are far too narrow."""
    ranges = {name: (low / 100, high / 100) for name, (low, high) in calibration.ranges.items()}
    return dataclasses.replace(calibration, ranges=ranges)


def card(architecture, processor=None, **settings):
    kind = getattr(transformers, architecture)
    generation = transformers.GenerationConfig()
    return Card("tiny", kind, kind.config_class(**settings), generation, processor)


def labels_of(card, data, labels=None):
    return [x["labels"].item() for x in read_samples(card, with_truth(card, data, labels), None)]


@pytest.mark.parametrize(
    ("architecture", "settings", "task"),
    [
        ("LlamaForCausalLM", {}, "language"),
        ("T5ForConditionalGeneration", {}, "language"),
        ("BertForMaskedLM", {}, "language"),
        ("WhisperForConditionalGeneration", {}, "transcription"),
        ("Wav2Vec2ForCTC", {}, "transcription"),
        ("BertForSequenceClassification", {}, "classification"),
        ("BertForSequenceClassification", {"num_labels": 1}, "regression"),
        ("BertModel", {}, "embedding"),
        ("BertForQuestionAnswering", {}, None),
    ],
)
def test_the_class_tells_the_task(architecture, settings, task):
    assert card(architecture, **settings).task == task


def test_clips_take_their_transcripts_in_every_form(tmp_path):
    speech, said = card("WhisperForConditionalGeneration", tiny.extractor()), ["one", "2"]
    files = [tmp_path / "a.wav", tmp_path / "b.flac"]
    for file, clip, text in zip(files, tiny.clips(2), said, strict=True):
        soundfile.write(file, clip, 16_000)
        file.with_suffix(".txt").write_text(text)
    assert labels_of(speech, tmp_path) == labels_of(speech, files) == said
    (table := tmp_path / "other.tsv").write_text("b.flac\tdeux\na.wav\tun\n")
    assert labels_of(speech, tmp_path, table) == ["un", "deux"]
    assert labels_of(speech, iter(tiny.clips(2)), said) == said
    assert labels_of(speech, [(files[0], "one"), {"audio": files[1], "sentence": "2"}]) == said
    assert labels_of(speech, feeds.drawn(speech, with_truth(speech, files), None)) == said
    with pytest.raises(calib.DataError, match="There are 1 labels, and more samples"):
        labels_of(speech, files, ["one"])
    with pytest.raises(calib.DataError, match="gives texts, and label 1 is 3"):
        labels_of(speech, files, [3, 4])


def test_texts_take_classes_amounts_or_answers(tmp_path):
    def labels(architecture, given, **settings):
        return labels_of(card(architecture, tiny.tokenizer(), **settings), TEXTS[:2], given)

    (file := tmp_path / "labels.txt").write_text("1\n0\n")
    assert labels("BertForSequenceClassification", file) == [1, 0]
    assert labels("BertForSequenceClassification", [0.5, -2], num_labels=1) == [0.5, -2]
    assert labels("T5ForConditionalGeneration", file) == ["1", "0"]
    with pytest.raises(calib.OptionError, match="each text is its own"):
        labels("LlamaForCausalLM", file)


@pytest.mark.slow
def test_a_decoder_has_the_perplexity_that_transformers_computes(monkeypatch):
    module, words = tiny.llama(), tiny.tokenizer()
    calibration = calib.calibrate(module, tiny.texts(), processor=words)
    report = calib.compare(module, calibration, TEXTS, show_samples=2, **QUICK)
    tokens = [words(text, return_tensors="pt").input_ids for text in TEXTS]
    losses = [module(x, labels=x).loss.item() for x in tokens]
    wanted = np.exp(np.average(losses, weights=[x.numel() - 1 for x in tokens]))
    assert (report.setup.task, report.setup.samples) == ("language", len(TEXTS))
    assert report.rows[0].metrics["perplexity"] == pytest.approx(wanted, rel=1e-4)
    assert report.passed
    assert len(report.gallery.samples) == 2

    monkeypatch.setattr(feeds, "_TOKENS_IN_A_RUN", 4)  # As a long text is, they are fed in pieces.
    monkeypatch.setattr(feeds, "_LOGITS_IN_A_RUN", 0)
    plain = calib.calibrate(module, tiny.texts(), processor=words, refine="none")
    report = calib.compare(module, ruined(plain), TEXTS, **QUICK)
    assert report.rows[0].metrics["perplexity"] == pytest.approx(wanted, rel=1e-4)
    assert not report.passed


@pytest.mark.slow
def test_whisper_generates_with_both_graphs_quantized():
    jiwer = pytest.importorskip("jiwer")
    processor = transformers.WhisperProcessor(tiny.extractor(), tiny.tokenizer())
    module, clips = tiny.whisper(), tiny.clips()
    inputs = processor(clips, sampling_rate=16_000, return_tensors="pt")

    def heard(model):
        tokens = [model.generate(x[None], max_new_tokens=12)[0] for x in inputs.input_features]
        return processor.batch_decode(tokens, skip_special_tokens=True)

    calibration = calib.calibrate(module, clips, processor=processor, refine="none")
    said = heard(module)
    encoder, decoder = calibration.graphs.values()
    deaf = calibration.of({"encoder_model": ruined(encoder), "decoder_model": decoder})
    exact, row = calib.compare(module, deaf, clips, labels=said, **QUICK).rows
    assert (row.backend, row.precision, row.passed) == ("onnxruntime", "int8", False)
    assert exact.metrics["wer"] == 0
    assert row.metrics["wer"] == jiwer.wer(said, heard(calib.quantize(module, deaf)))
    with pytest.raises(calib.OptionError, match="language or transcription, not embedding"):
        calib.compare(module, calibration, clips, task="embedding")
    with pytest.raises(calib.OptionError, match="only with both of its graphs"):
        calib.tune(module, decoder, clips, task="transcription")


@pytest.mark.slow
def test_a_ctc_model_is_decoded_by_its_own_tokenizer(tmp_path):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABC"]
    (vocabulary := tmp_path / "vocab.json").write_text(
        json.dumps({x: letters.index(x) for x in letters})
    )
    parts = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(vocabulary)
    processor = transformers.Wav2Vec2Processor(*parts)
    sizes = {"conv_dim": [8, 8], "conv_kernel": [40, 20], "conv_stride": [20, 20]}
    sizes |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    module = tiny.make("Wav2Vec2ForCTC", vocab_size=len(letters), num_hidden_layers=1, **sizes)
    clips = tiny.clips()
    inputs = processor(clips, sampling_rate=16_000, return_tensors="pt")
    said = processor.batch_decode(module(**inputs).logits.argmax(-1))
    said = [text.replace("<s>", "").replace("</s>", "").replace("<unk>", "") for text in said]
    calibration = calib.calibrate(module, clips, processor=processor, refine="none")
    report = calib.compare(module, ruined(calibration), clips, labels=said, **QUICK)
    assert report.setup.task == "transcription"
    assert report.rows[0].metrics["cer"] == 0
    assert not report.passed
