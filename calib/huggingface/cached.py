"""Exporting the models that generate, with their KV cache as inputs and outputs.

One graph serves prompts, where the past is empty, and steps, so the weights are stored once.
"""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from calib.errors import ModelError
from calib.graph.storage import root_cause
from calib.graph.torch_export import parameters
from calib.huggingface.export import Examples, Sizes, Tensors, export
from calib.huggingface.names import CROSS, PAST, PRESENT, decoder_axes

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_OWN = ".decoder."  # In the names of self-attention's keys and values, if there is an encoder.


def export_decoder(model: Any) -> ir.Model:
    def examples(sizes: Sizes) -> Tensors:
        inputs = _step(model, sizes, "position_ids" in parameters(model))
        cache = _filled_cache(model, {"input_ids": inputs["input_ids"]})
        return inputs | _past(cache, sizes.past, ".")

    return export(model, _decode, examples, decoder_axes)


def export_decoder_of(model: Any, encoder_examples: Examples) -> ir.Model:
    """The decoder of an encoder-decoder."""

    def examples(sizes: Sizes) -> Tensors:
        source = encoder_examples(sizes)
        inputs = _step(model, sizes, "decoder_position_ids" in parameters(model))
        cache = _filled_cache(model, source | {"decoder_input_ids": inputs["input_ids"]})
        encoded = encode(model, source)
        inputs["encoder_hidden_states"] = encoded["last_hidden_state"]
        if "attention_mask" in source:
            inputs["encoder_attention_mask"] = source["attention_mask"]
        cross = _tensors(cache.cross_attention_cache, PAST, CROSS)
        inputs |= _past(cache.self_attention_cache, sizes.past, _OWN)
        return inputs | {name: tensor.contiguous() for name, tensor in cross}

    return export(model, _decode_across, examples, decoder_axes)


def encode(model: Any, inputs: Tensors) -> Tensors:
    """The encoder's states, and cross-attention's keys and values, which serve every step.

    One step of the decoder puts those in the cache. The exporter drops the rest of that step.
    """
    import torch

    start = torch.zeros((next(iter(inputs.values())).shape[0], 1), dtype=torch.long)
    outputs = _call(model, inputs | {"decoder_input_ids": start})
    cross = _tensors(_cache_in(outputs).cross_attention_cache, PRESENT, CROSS)
    return {"last_hidden_state": outputs.encoder_last_hidden_state, **dict(cross)}


def tokens(config: Any, batch: int, length: int) -> Any:
    """Made-up tokens. The first few of a vocabulary are special, and are left out."""
    import torch

    known = config.get_text_config(decoder=True).vocab_size
    return (torch.arange(batch * length).reshape(batch, length) % 8 + 4) % known


def _decode(model: Any, inputs: Tensors) -> Tensors:
    cache = _as_cache(inputs, ".")
    given = {name: tensor for name, tensor in inputs.items() if not name.startswith(PAST)}
    logits = _call(model, given, cache).logits
    return {"logits": logits, **dict(_tensors(cache, PRESENT, "."))}


def _decode_across(model: Any, inputs: Tensors) -> Tensors:
    from transformers import EncoderDecoderCache
    from transformers.modeling_outputs import BaseModelOutput

    own = _as_cache(inputs, _OWN)
    keys = ("input_ids", "attention_mask", "position_ids")
    given = {f"decoder_{name}": inputs[name] for name in keys if name in inputs}
    given["encoder_outputs"] = BaseModelOutput(inputs["encoder_hidden_states"])
    given["attention_mask"] = inputs.get("encoder_attention_mask")
    logits = _call(model, given, EncoderDecoderCache(own, _as_cache(inputs, CROSS))).logits
    return {"logits": logits, **dict(_tensors(own, PRESENT, _OWN))}


def _call(model: Any, inputs: Tensors, cache: Any = None) -> Any:
    keyword = "cache" if "cache" in parameters(model) else "past_key_values"
    given = {} if cache is None else {keyword: cache}
    return model(**inputs, **given, use_cache=True, return_dict=True)


def _cache_in(outputs: Any) -> Any:
    from transformers import Cache

    return next((each for each in outputs.values() if isinstance(each, Cache)), None)


def _filled_cache(model: Any, inputs: Tensors) -> Any:
    """The model's own cache after a short prompt. It must hold keys and values, and no more."""
    try:
        cache = _cache_in(_call(model, inputs))
    except Exception as error:  # The model's code may raise anything.
        raise _unexportable(model, f"a prompt fails with it ({root_cause(error)})") from error
    if cache is None:
        raise _unexportable(model, "it returns no transformers.Cache")
    for half in (getattr(cache, f"{kind}_attention_cache", cache) for kind in ("self", "cross")):
        for layer in half.layers:
            if type(layer).__name__ not in _PLAIN_LAYERS:
                raise _unexportable(model, f"it has a {type(layer).__name__}")
            if layer.keys is None or layer.keys.ndim != 4:
                raise _unexportable(model, "one of its layers has no keys of its own")
    return cache


def _unexportable(model: Any, cause: str) -> ModelError:
    return ModelError(
        f"cannot export the cache of {type(model).__name__}: {cause}. calib takes only a cache "
        "of attention's keys and values, and does not export a decoder without its cache"
    )


def _step(model: Any, sizes: Sizes, has_positions: bool) -> Tensors:
    """New tokens after a past. All rows but the first are padded on the left."""
    import torch

    mask = torch.ones((sizes.batch, sizes.past + sizes.length), dtype=torch.long)
    mask[1:, 0] = 0 if sizes.past else 1
    inputs = {"input_ids": tokens(model.config, sizes.batch, sizes.length), "attention_mask": mask}
    positions = (mask.cumsum(1) - 1)[:, sizes.past :].contiguous()
    return inputs | {"position_ids": positions} if has_positions else inputs


def _past(cache: Any, length: int, kind: str) -> Tensors:
    """Tensors like the cache's, of any length."""
    return {
        name: tensor[:, :, :1].repeat(1, 1, length, 1)
        for name, tensor in _tensors(cache, PAST, kind)
    }


def _tensors(cache: Any, prefix: str, kind: str) -> Iterator[tuple[str, Any]]:
    for number, layer in enumerate(cache.layers):
        yield f"{prefix}{number}{kind}key", layer.keys
        yield f"{prefix}{number}{kind}value", layer.values


def _as_cache(inputs: Tensors, kind: str) -> Any:
    """It keeps every token. Where a model has a sliding window, its mask hides the older ones."""
    from transformers import DynamicCache

    past = [tensor for name, tensor in inputs.items() if name.startswith(PAST) and kind in name]
    return DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
