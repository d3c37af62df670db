"""The other kinds of model. Each costs an export."""

import numpy as np
import pytest
import torch

import calib
from tests.graphs import sqnr
from tests.huggingface import tiny

pytestmark = pytest.mark.slow


def test_speech_is_transcribed_by_the_models_own_generate(tmp_path):
    module, extractor = tiny.whisper(), tiny.extractor()
    calibration = calib.calibrate(module, tiny.clips(), processor=extractor)
    inputs = extractor(tiny.clips(2), sampling_rate=16_000, return_tensors="pt")
    pretrained = calib.huggingface.load(module)
    with tiny.in_float(pretrained) as model:
        tiny.assert_generates_alike(module, model, inputs)
    layers = calibration.graphs["decoder_model"].plan(module).formats
    assert any("encoder_attn.q_proj" in name for name in layers)
    assert not any("encoder_attn.k_proj" in name for name in layers)

    calib.quantize(module, calibration).save(tmp_path / "saved")
    start = {"decoder_input_ids": torch.tensor([[tiny.START, 5]] * 2)}
    with calib.huggingface.open_folder(tmp_path / "saved") as model, torch.no_grad():
        assert sqnr(*(each(**inputs, **start).logits.numpy() for each in (module, model))) > 20


def test_a_sentence_model_keeps_its_pooling_and_its_limit(tmp_path):
    from sentence_transformers import SentenceTransformer

    tiny.bert("BertModel").save_pretrained(tmp_path / "bert")
    tiny.tokenizer().save_pretrained(tmp_path / "bert")
    module = SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    module.max_seq_length = 16
    module.save(str(tmp_path / "pooled"))

    calibration = calib.calibrate(tmp_path / "pooled", tiny.texts())
    calib.quantize(tmp_path / "pooled", calibration).save(tmp_path / "saved")
    texts = tiny.texts(10, seed=1)
    with calib.huggingface.open_folder(tmp_path / "saved") as model:
        assert sqnr(module.encode(texts), model.encode(texts)) > 25
        with pytest.raises(calib.DataError, match=r"has 17 tokens, and the context .* is 16"):
            model.encode(" ".join(["w1"] * 17))


def test_tensors_take_the_torch_route_which_says_that_it_drops_the_cache():
    module, ids = tiny.llama(), np.random.default_rng(0).integers(4, 64, (8, 6))
    with pytest.warns(calib.CalibWarning, match="returns a KV cache"):
        calibration = calib.calibrate(module, {"input_ids": ids})
    with calib.quantize(module, calibration).open() as run, torch.no_grad():
        [logits] = run([ids])
        assert sqnr(module(torch.tensor(ids)).logits.numpy(), logits) > 20


def test_a_real_folder_of_optimums_is_found_by_its_name():
    name = "Xenova/all-MiniLM-L6-v2"
    texts = [f"The {a} {b} today." for a in ("train", "shop", "rain") for b in ("stops", "is late")]
    quantized = calib.quantize(name, calib.calibrate(name, texts, refine="none", formats="w8"))
    inputs = quantized.processor(
        ["A dog barks.", "Prices rose sharply today."], padding=True, return_tensors="pt"
    )
    with quantized.open() as model, tiny.in_float(calib.huggingface.load(name)) as reference:
        assert sqnr(*(x(**inputs).last_hidden_state.numpy() for x in (reference, model))) > 25
