"""One tiny decoder, exported once. Its window is shorter than its prompts."""

import numpy as np
import onnxruntime
import pytest
import torch
from click.testing import CliRunner

import calib
from calib.cli import main
from calib.huggingface import feeds, modules
from tests.graphs import sqnr
from tests.huggingface import tiny


@pytest.fixture(scope="module")
def module():
    return tiny.llama("MistralForCausalLM", sliding_window=6)


@pytest.fixture(scope="module")
def pretrained(module):
    return calib.huggingface.load(module, tiny.tokenizer())


@pytest.fixture(scope="module")
def calibration(module, pretrained):
    return calib.calibrate(module, iter(tiny.texts()))


@pytest.fixture
def folder(pretrained, module, tmp_path):
    """As Optimum lays a decoder out."""
    pretrained.graphs["model"].save(tmp_path / "model.onnx")
    module.config.architectures = [type(module).__name__]
    module.config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    module.config.architectures = None
    return tmp_path


@pytest.mark.parametrize("how", [{}, {"num_beams": 3}, {"do_sample": True}, {"use_cache": False}])
def test_the_graph_generates_as_the_module_does(module, pretrained, how):
    with tiny.in_float(pretrained) as model:
        tiny.assert_generates_alike(module, model, tiny.prompts(), **how)


def test_every_token_is_calibrated_on_once_in_prompts_and_in_steps(pretrained, monkeypatch):
    monkeypatch.setattr(feeds, "_TOKENS_IN_A_RUN", 8)
    card, graphs = pretrained.card, pretrained.graphs
    batches = list(feeds.feeds_for(card, graphs, "model", tiny.texts(), labelled=False))
    lengths = {(x["input_ids"].shape[1], x["past_key_values.0.key"].shape[2]) for x in batches}
    assert sum(x["input_ids"].size for x in batches) == len(" ".join(tiny.texts()).split())
    assert (8, 0) in lengths
    assert any(new == 1 and past for new, past in lengths)
    assert any(new > 1 and past for new, past in lengths)


@pytest.mark.parametrize(
    "backend",
    ["onnxruntime", *(pytest.param(x, marks=pytest.mark.slow) for x in ("openvino", "tvm"))],
)
def test_the_saved_folder_generates(module, calibration, backend, tmp_path):
    quantized = calib.quantize(module, calibration, backend)
    for _ in range(2):
        quantized.save(tmp_path / "saved")
    inputs = tiny.prompts()
    with calib.huggingface.open_folder(tmp_path / "saved") as model, torch.no_grad():
        tiny.assert_generates_alike(quantized, model, inputs, num_beams=2)
        assert model.processor("w1 w2").input_ids == [5, 6]
        wanted, got = (each(**inputs).logits[:, -1].numpy() for each in (module, model))
    assert sqnr(wanted, got) > 20


def test_the_saved_graph_has_its_cache_and_names_in_a_plain_runtime(module, calibration, tmp_path):
    calib.quantize(module, calibration).save(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [x.name for x in session.get_outputs()] == ["logits", "present.0.key", "present.0.value"]
    assert session.get_inputs()[-1].shape == ["batch_size", 2, "past_sequence_length", 8]
    assert "lm_head/MatMul" in calibration.plan(module).formats


def test_a_module_is_exported_once_until_it_changes(module, pretrained):
    module.generate(**tiny.prompts(), max_new_tokens=2)
    assert calib.huggingface.load(module).graphs is pretrained.graphs
    other = tiny.llama()
    states = [modules.state_of(other)]
    other.lm_head.weight.data[0, 0] += 1
    states.append(modules.state_of(other))
    other.generation_config.max_length = 7
    assert len({*states, modules.state_of(other)}) == 3


def test_what_is_past_the_context_is_refused(module, calibration):
    long = " ".join(["w1"] * (tiny.CONTEXT + 1))
    with pytest.raises(calib.DataError, match=r"Text 2 has 49 tokens, and the context .* is 48"):
        calib.calibrate(module, ["w1 w2", long])
    quantized = calib.quantize(module, calibration)
    for length in (49, 47):
        with pytest.raises(calib.DataError, match=r"has 49 tokens, and the context .* is 48"):
            quantized.generate(torch.full((1, length), 5), min_new_tokens=5, max_new_tokens=5)


def test_what_the_graph_cannot_obey_is_refused(module, calibration):
    quantized = calib.quantize(module, calibration)
    with pytest.raises(calib.OptionError, match="StaticCache"):
        quantized.generate(**tiny.prompts(), max_new_tokens=2, cache_implementation="static")
    with quantized.open() as model, pytest.raises(calib.OptionError, match="labels"):
        model(**tiny.prompts(), labels=tiny.prompts().input_ids)


def test_a_cache_of_another_kind_is_refused():
    mamba = tiny.make("MambaForCausalLM", hidden_size=8, num_hidden_layers=1, vocab_size=64)
    with pytest.raises(calib.ModelError, match="cache of MambaForCausalLM: it has a Linear"):
        calib.calibrate(mamba, tiny.texts(), processor=tiny.tokenizer())


def test_a_save_leaves_another_models_folder_alone(module, calibration, folder):
    before = (folder / "model.onnx").read_bytes()
    with pytest.raises(calib.OptionError, match="not an empty folder"):
        calib.quantize(module, calibration).save(folder)
    assert (folder / "model.onnx").read_bytes() == before


def test_one_command_goes_from_a_folder_to_text(folder, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    np.savetxt("texts.txt", tiny.texts(), fmt="%s")
    prompt = ["--max-new-tokens", "3", "--prompt", "w1 w2"]
    made = CliRunner().invoke(
        main, ["quantize", str(folder), "--data", "texts.txt", "-o", "q", *prompt]
    )
    assert made.exit_code == 0, made.output
    text = made.stdout.splitlines()[-1]
    assert text.startswith("w1 w2 w")
    assert CliRunner().invoke(main, ["generate", "q", *prompt[:2], "w1 w2"]).stdout == f"{text}\n"
