"""Models with random weights, and processors that need no download."""

from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from calib.huggingface.steps import float_graph

# What optimum-onnx 0.1.0 made of the random T5 in its folder `torch`.
OPTIMUM_T5 = Path(__file__).with_name("optimum-t5")
WORDS = [f"w{number}" for number in range(60)]
PAD, END, START = 0, 1, 2
CONTEXT = 48
_TOKENS = {"vocab_size": 64, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": START}
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": CONTEXT, **_TOKENS}


def texts(count=16, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(3, 12))) for _ in range(count)]


def tokenizer():
    vocabulary = {word: n for n, word in enumerate(["<pad>", "</s>", "<s>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def clips(count=4):
    return list(np.random.default_rng(0).normal(0, 0.1, (count, 12_000)).astype(np.float32))


def extractor():
    return transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


def make(architecture, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**settings)).eval()


def llama(architecture="LlamaForCausalLM", **settings):
    grouped = {"num_key_value_heads": 2, "initializer_range": 0.2}
    return make(architecture, **_SIZES | grouped | settings)


def bert(architecture="BertForSequenceClassification", **settings):
    return make(architecture, **_SIZES | {"initializer_range": 0.2} | settings)


def whisper():
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 50, "init_std": 0.2}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 4, f"{half}_ffn_dim": 64}
    tokens = _TOKENS | {"decoder_start_token_id": START, "begin_suppress_tokens": None}
    return make("WhisperForConditionalGeneration", max_target_positions=24, **sizes, **tokens)


def prompts(**options):
    """Three texts of different lengths, padded on the left."""
    return tokenizer()(
        texts(3), return_tensors="pt", padding=True, **{"padding_side": "left"} | options
    )


@contextmanager
def in_float(pretrained):
    """The model's graphs as a transformers model, with nothing quantized."""
    from calib.huggingface.running import running_model

    with ExitStack() as sessions:
        graphs = {k: sessions.enter_context(float_graph(x)) for k, x in pretrained.graphs.items()}
        yield running_model(pretrained.card, graphs)


def assert_generates_alike(module, other, inputs, **options):
    """The scores of every step must agree, and not only the tokens that they lead to."""
    options |= {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    results = []
    for model in (module, other):
        torch.manual_seed(0)
        results.append(model.generate(**inputs, **options))
    wanted, got = results
    assert got.sequences.tolist() == wanted.sequences.tolist()
    torch.testing.assert_close(got.logits, wanted.logits, rtol=0, atol=2e-3)
