"""An encoder and a merged decoder, as Optimum exports them."""

import shutil

import onnx
import pytest
import transformers

import calib
from calib.huggingface.feeds import feeds_for
from tests.huggingface import tiny

FOLDER = tiny.OPTIMUM_T5


@pytest.fixture(scope="module")
def pretrained():
    return calib.huggingface.load(FOLDER, tiny.tokenizer())


@pytest.fixture(scope="module")
def calibration(pretrained):
    return calib.calibrate(pretrained, tiny.texts(4), formats={"*": "w8", "*lm_head*": "float"})


def test_a_merged_decoder_generates_as_the_module_did(pretrained):
    module = transformers.T5ForConditionalGeneration.from_pretrained(FOLDER / "torch")
    with tiny.in_float(pretrained) as model:
        tiny.assert_generates_alike(module, model, tiny.prompts(padding_side="right"), num_beams=2)


def test_the_decoder_is_fed_the_encoders_keys_and_its_own_answer(pretrained):
    text = tiny.texts(1)
    prompt, step = feeds_for(pretrained.card, pretrained.graphs, "decoder_model", text)
    inputs = tiny.tokenizer()(text, return_tensors="pt")
    with tiny.in_float(pretrained) as model:
        answer, keys = model.generate(**inputs, max_new_tokens=8), model.get_encoder()(**inputs)
    assert prompt["input_ids"][:, :9].tolist() == answer.tolist()
    assert (step["past_key_values.0.encoder.key"] == keys["present.0.encoder.key"].numpy()).all()
    assert step["past_key_values.0.decoder.key"].shape[2] == prompt["input_ids"].shape[1]


def test_both_graphs_save_and_load_as_one(pretrained, calibration, tmp_path):
    calibration.save(tmp_path / "t5.calib")
    loaded = calib.Calibration.load(tmp_path / "t5.calib")
    assert str(loaded) == str(calibration)
    quantized = calib.quantize(pretrained, loaded)
    formats = {name: set(x.plan.formats.values()) for name, x in quantized.graphs.items()}
    assert formats == {"encoder_model": {"w8"}, "decoder_model": {"w8", "float"}}
    quantized.save(tmp_path / "t5")
    with calib.huggingface.open_folder(tmp_path / "t5") as model:
        tiny.assert_generates_alike(quantized, model, tiny.prompts(padding_side="right"))

    content = (tmp_path / "t5.calib").read_bytes()
    (tmp_path / "bad.calib").write_bytes(content[:500] + b"damage" + content[506:])
    with pytest.raises(calib.CalibrationError, match=r"bad\.calib is cut off or damaged"):
        calib.Calibration.load(tmp_path / "bad.calib")


def test_work_on_one_graph_asks_which(pretrained, calibration):
    with pytest.raises(calib.OptionError, match=r"calibration\.graphs\['encoder_model'\]"):
        calibration.plan(pretrained)
    assert calibration.graphs["decoder_model"].plan(pretrained).formats
    with pytest.raises(calib.OptionError, match="'nowhere' matches no node"):
        calib.calibrate(pretrained, tiny.texts(2), exclude="nowhere")


@pytest.mark.slow
def test_a_row_runs_both_graphs_on_the_true_answers(pretrained, calibration):
    texts, answers = tiny.texts(2, seed=1), tiny.texts(2, seed=2)
    quick = {"backends": ["onnxruntime"], "iterations": 1, "repetitions": 1}
    report = calib.compare(pretrained, calibration, texts, labels=answers, **quick)
    exact, row = report.rows
    assert {layer.split("/")[0] for layer in row.formats} == {"encoder_model", "decoder_model"}
    assert 0 < row.metrics["kl_divergence"] < 0.01
    assert report.passed
    module = transformers.T5ForConditionalGeneration.from_pretrained(FOLDER / "torch")
    inputs = tiny.tokenizer()(texts, text_target=answers, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tiny.PAD] = -100
    assert exact.metrics["perplexity"] == pytest.approx(module(**inputs).loss.exp().item(), 1e-3)


def test_a_decoder_without_its_cache_is_refused(tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["torch"])
    (tmp_path / "decoder_model_merged.onnx").unlink()
    onnx.save(onnx.load(FOLDER / "encoder_model.onnx"), tmp_path / "decoder_model.onnx")
    with pytest.raises(calib.ModelError, match="has no KV cache"):
        calib.huggingface.load(tmp_path)


def test_a_missing_tokenizer_is_named(tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    with pytest.raises(calib.OptionError, match="no tokenizer was found"):
        calib.calibrate(tmp_path, tiny.texts())
