"""From a model of transformers or sentence-transformers to its graphs."""

import copy
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib import progress
from calib.errors import ModelError, how_to_install
from calib.graph import Model, torch_export
from calib.graph.model import normalised
from calib.graph.torch_state import digest_of
from calib.huggingface import cached, names
from calib.huggingface.audio import features
from calib.huggingface.card import Card, find_processor, main_input, require_transformers
from calib.huggingface.export import Sizes, Tensors, export

SENTENCE_EMBEDDING = "sentence_embedding"


def is_sentence_model(source: object) -> bool:
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(source, library.SentenceTransformer)


def from_pretrained(place: str, card: Card) -> Any:
    import torch

    if not _has_pooling(place):
        return card.architecture.from_pretrained(place, dtype=torch.float32)
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        remedy = how_to_install("huggingface")
        raise ModelError(f"{place} needs sentence-transformers to pool; {remedy}") from error
    return SentenceTransformer(place, device="cpu", model_kwargs={"dtype": torch.float32})


def card_of(module: Any, processor: Any) -> Card:
    transformers = require_transformers(type(module).__name__)
    inner = next((x for x in module.modules() if isinstance(x, transformers.PreTrainedModel)), None)
    if inner is None:
        raise ModelError(f"cannot export this {type(module).__name__}: it holds no transformer")
    place, kind = inner.name_or_path, type(inner)
    name, config = place or kind.__name__, copy.deepcopy(inner.config)
    if inner is module:
        processor = find_processor(place) if processor is None else processor
        generation_config = copy.deepcopy(getattr(module, "generation_config", None))
        return Card(name, kind, config, generation_config, processor)
    prompt = module.prompts.get(module.default_prompt_name, "")
    if prompt and not all(getattr(step, "include_prompt", True) for step in module):
        raise ModelError(f"cannot export {name}: its pooling leaves out the prompt's tokens")
    processor = module.tokenizer if processor is None else processor
    return Card(name, kind, config, None, processor, module.max_seq_length, prompt)


def state_of(module: Any) -> object:
    """What users change of such a model. All that it holds would include loggers and caches."""
    parts: list[Any] = [
        [*module.named_parameters(), *module.named_buffers()],
        getattr(module, "prompts", ()),
    ]
    for name, part in module.named_modules():
        plain = {
            key: x for key, x in vars(part).items() if isinstance(x, int | float | str | tuple)
        }
        hooks = [*part._forward_hooks, *part._forward_pre_hooks]
        parts.append((name, type(part).__name__, repr(plain | {"training": False}), hooks))
    owners = (module, *module.children())
    configs = (getattr(x, key, None) for x in owners for key in ("config", "generation_config"))
    return digest_of([*parts, *map(repr, configs), getattr(module, "max_seq_length", None)])


def export_graphs(module: Any, card: Card) -> dict[str, Model]:
    """The module is exported in float32 and eval mode, and left as it is."""
    import torch

    if main_input(card.architecture) != "input_ids" and not card.takes_audio:
        raise ModelError(
            f"{card.name} takes {main_input(card.architecture)}, and not texts or audio. "
            "Give calib the torch module, and tensors as data"
        )
    if any(x.dtype != torch.float32 or x.device.type != "cpu" for x in module.parameters()):
        module = copy.deepcopy(module).to("cpu", torch.float32)
    with progress.task(f"Exporting {card.name}"), torch_export.evaluating(module), torch.no_grad():
        graphs = _graphs(module, card)
        label = {name: f"{card.name} {name}" if len(graphs) > 1 else card.name for name in graphs}
        return {name: normalised(label[name], graph) for name, graph in graphs.items()}


def _graphs(module: Any, card: Card) -> dict[str, ir.Model]:
    examples = partial(_clips if card.takes_audio else _texts, card)
    if is_sentence_model(module):
        return {names.MODEL: export(module, _embed, examples, _axes)}
    if not module.can_generate():
        return {names.MODEL: export(module, _predict, examples, _axes)}
    if not card.config.is_encoder_decoder:
        return {names.MODEL: cached.export_decoder(module)}
    decoder = cached.export_decoder_of(module, examples)  # First, since it checks the cache.
    return {names.ENCODER: export(module, cached.encode, examples, _axes), names.DECODER: decoder}


def _predict(module: Any, inputs: Tensors) -> Tensors:
    import torch

    # Without a head that generates, no later call would read a cache.
    no_cache = {"use_cache": False} if "use_cache" in torch_export.parameters(module) else {}
    outputs = module(**inputs, **no_cache, return_dict=True)
    return {name: each for name, each in outputs.items() if isinstance(each, torch.Tensor)}


def _embed(module: Any, inputs: Tensors) -> Tensors:
    outputs = module(dict(inputs))
    return {
        SENTENCE_EMBEDDING: outputs[SENTENCE_EMBEDDING][:, : module.truncate_dim],
        "token_embeddings": outputs["token_embeddings"],
    }


def _texts(card: Card, sizes: Sizes) -> Tensors:
    """Each text ends in the token for that, at which some heads read."""
    length = sizes.length + 4
    tokens = cached.tokens(card.config, sizes.batch, length)
    if isinstance(end := getattr(card.config, "eos_token_id", None), int):
        tokens[:, -1] = min(end, card.config.get_text_config().vocab_size - 1)
    inputs = {"input_ids": tokens, "attention_mask": tokens.new_ones(tokens.shape)}
    inputs["attention_mask"][1:, -1] = 0
    if getattr(card.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = tokens.new_zeros(tokens.shape)
    return inputs


def _clips(card: Card, sizes: Sizes) -> Tensors:
    import torch

    extractor = card.feature_extractor
    samples = min(
        extractor.sampling_rate // 4 * sizes.length, getattr(extractor, "n_samples", sys.maxsize)
    )
    clips = np.random.default_rng(0).normal(0, 0.1, (sizes.batch, samples)).astype(np.float32)
    return {name: torch.from_numpy(x) for name, x in features(extractor, list(clips)).items()}


def _axes(name: str) -> dict[int, str]:
    return {0: names.BATCH}  # Any other axis that varies is the length.


def _has_pooling(place: str) -> bool:
    """Whether sentence-transformers saved it, as a model that embeds."""
    from transformers.utils import cached_file

    listing = cached_file(place, "modules.json", _raise_exceptions_for_missing_entries=False)
    steps = json.loads(Path(listing).read_text(encoding="utf-8")) if listing else []
    return any(step["type"].endswith(".Pooling") for step in steps)
