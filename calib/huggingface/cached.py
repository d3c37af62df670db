"""Exporting the models that generate, with their KV cache as inputs and outputs.

One graph serves prompts, where the past is empty, and steps, so the weights are stored once.
"""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from calib.errors import ModelError
from calib.graph.torch_export import parameters
from calib.huggingface import names
from calib.huggingface.export import Tensors, export
from calib.huggingface.names import BATCH, ENCODER_LENGTH, LENGTH, PAST, PRESENT

# No two are equal, and none is 1, which the exporter would take for a rule.
_BATCH, _LENGTH, _PAST_LENGTH = 2, 3, 5
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def export_decoder(model: Any) -> ir.Model:
    import torch

    examples = {
        "input_ids": _tokens(_LENGTH),
        "attention_mask": _tokens(_PAST_LENGTH + _LENGTH),
    }
    if "position_ids" in parameters(model):
        examples["position_ids"] = torch.arange(_LENGTH).repeat(_BATCH, 1) + _PAST_LENGTH
    cache = _filled_cache(model, {"input_ids": _tokens(_PAST_LENGTH)})
    examples |= _past(cache)
    return export(model, _decode, examples, {name: _axes(name) for name in examples})


def export_encoder(model: Any, examples: Tensors, axes: Any) -> ir.Model:
    """The encoder, which also gives cross-attention its keys and values, once for all steps."""
    return export(model, _encode, examples, axes)


def export_second_half(model: Any, encoder_inputs: Tensors) -> ir.Model:
    """The decoder of an encoder-decoder."""
    cache = _filled_cache(model, encoder_inputs | {"decoder_input_ids": _tokens(_PAST_LENGTH)})
    examples = {
        "input_ids": _tokens(_LENGTH),
        "encoder_hidden_states": _encode(model, encoder_inputs)["last_hidden_state"],
    }
    if "attention_mask" in encoder_inputs:
        examples["encoder_attention_mask"] = encoder_inputs["attention_mask"]
    if "decoder_position_ids" in parameters(model):  # Prompts may then be padded on the left.
        examples["attention_mask"] = _tokens(_PAST_LENGTH + _LENGTH)
        examples["position_ids"] = _tokens(_LENGTH).cumsum(1) + _PAST_LENGTH - 1
    examples |= _past(cache.self_attention_cache, ".decoder.")
    examples |= _past(cache.cross_attention_cache, names.CROSS)
    axes = {name: _axes(name) for name in examples}
    if "attention_mask" in encoder_inputs and "input_ids" not in encoder_inputs:
        axes["encoder_attention_mask"][1] = "encoder_input_length"  # Sound is subsampled.
    return export(model, _decode_across, examples, axes)


def _decode(model: Any, inputs: Tensors) -> Tensors:
    cache = _as_cache(inputs, ".")
    given = {name: tensor for name, tensor in inputs.items() if not name.startswith(PAST)}
    logits = _call(model, given, cache).logits
    return {"logits": logits, **dict(_tensors(cache, PRESENT))}


def _encode(model: Any, inputs: Tensors) -> Tensors:
    """One step of the decoder fills the cache. The exporter drops the rest of that step."""
    import torch

    batch = next(iter(inputs.values())).shape[0]
    start = torch.zeros((batch, 1), dtype=torch.long)
    outputs = _call(model, inputs | {"decoder_input_ids": start})
    cross = _cache_in(outputs).cross_attention_cache
    states = {"last_hidden_state": outputs.encoder_last_hidden_state}
    return states | dict(_tensors(cross, PRESENT, names.CROSS))


def _decode_across(model: Any, inputs: Tensors) -> Tensors:
    from transformers import EncoderDecoderCache
    from transformers.modeling_outputs import BaseModelOutput

    own = _as_cache(inputs, ".decoder.")
    given = {
        f"decoder_{name}": inputs[name]
        for name in ("input_ids", "attention_mask", "position_ids")
        if name in inputs
    }
    given["encoder_outputs"] = BaseModelOutput(inputs["encoder_hidden_states"])
    given["attention_mask"] = inputs.get("encoder_attention_mask")
    logits = _call(model, given, EncoderDecoderCache(own, _as_cache(inputs, names.CROSS))).logits
    return {"logits": logits, **dict(_tensors(own, PRESENT, ".decoder."))}


def _call(model: Any, inputs: Tensors, cache: Any = None) -> Any:
    keyword = "cache" if "cache" in parameters(model) else "past_key_values"
    given = {} if cache is None else {keyword: cache}
    return model(**inputs, **given, use_cache=True, return_dict=True)


def _cache_in(outputs: Any) -> Any:
    from transformers import Cache

    return next((each for each in outputs.values() if isinstance(each, Cache)), None)


def _filled_cache(model: Any, inputs: Tensors) -> Any:
    """The model's own cache after a short prompt. It must hold keys and values and no more."""
    cache = _cache_in(_call(model, inputs))
    halves = [getattr(cache, f"{half}_attention_cache", cache) for half in ("self", "cross")]
    if cache is None:
        raise _unexportable(model, "it returns no transformers.Cache")
    for layer in (layer for half in halves for layer in half.layers):
        if type(layer).__name__ not in _PLAIN_LAYERS:
            raise _unexportable(model, f"it has a {type(layer).__name__}")
        if layer.keys is None or layer.keys.ndim != 4:
            raise _unexportable(model, "one of its layers has no keys of its own")
    return cache


def _unexportable(model: Any, cause: str) -> ModelError:
    return ModelError(
        f"cannot export the cache of {type(model).__name__}: {cause}, and calib takes only caches "
        "of attention's keys and values. Without its cache, each new token would cost a whole prompt"
    )


def _past(cache: Any, kind: str = ".") -> Tensors:
    """Examples of the cache's tensors. A sliding window may have cut them short of the mask."""
    past = dict(_tensors(cache, PAST, kind))
    if kind == names.CROSS:
        return {name: tensor.contiguous() for name, tensor in past.items()}
    return {name: t[:, :, :1].repeat(1, 1, _PAST_LENGTH, 1) for name, t in past.items()}


def _tensors(cache: Any, prefix: str, kind: str = ".") -> Iterator[tuple[str, Any]]:
    for number, layer in enumerate(cache.layers):
        yield f"{prefix}{number}{kind}key", layer.keys
        yield f"{prefix}{number}{kind}value", layer.values


def _as_cache(inputs: Tensors, kind: str) -> Any:
    """It keeps every token. Where a model has a sliding window, its mask hides the older ones."""
    from transformers import DynamicCache

    past = [tensor for name, tensor in inputs.items() if name.startswith(PAST) and kind in name]
    return DynamicCache(list(zip(past[::2], past[1::2], strict=True)))


def _tokens(length: int) -> Any:
    import torch

    return torch.ones((_BATCH, length), dtype=torch.long)


def _axes(name: str) -> dict[int, str]:
    if name.startswith(PAST):
        return {0: BATCH, 2: ENCODER_LENGTH if names.CROSS in name else names.PAST_LENGTH}
    if name.startswith("encoder_"):
        return {0: BATCH, 1: ENCODER_LENGTH}
    return {0: BATCH, 1: names.TOTAL_LENGTH if name == "attention_mask" else LENGTH}
