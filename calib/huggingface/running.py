"""Graphs that run, dressed as the transformers model that they came from.

The model's own class is made without weights, and only its `forward` is replaced. So `generate`
is the library's, with all that the class adds to it, such as Whisper's choice of a language.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.utils import ModelOutput

from calib.errors import DataError, OptionError
from calib.huggingface import names
from calib.huggingface.card import Card, main_input
from calib.huggingface.feeds import padded_batches
from calib.huggingface.modules import SENTENCE_EMBEDDING
from calib.huggingface.samples import read_samples
from calib.huggingface.steps import Arrays, Decoder, Graph, for_decoder, is_decoder
from calib.logs import silenced

_NOT_IN_GRAPHS = (
    *("labels", "inputs_embeds", "decoder_inputs_embeds"),
    *("output_attentions", "output_hidden_states"),
)


def running_model(
    card: Card, graphs: Mapping[str, Graph], close: Callable[[], None] = lambda: None
) -> Any:
    """An instance of the model's class. It closes the graphs at the end of a `with` block."""
    *_, last = graphs.values()
    kind = _Translator if len(graphs) > 1 else _Generator if is_decoder(last.inputs) else _Encoder
    own_class = type(card.architecture.__name__, (kind, card.architecture), {})
    config = copy.deepcopy(card.config)
    config.use_cache = True
    with torch.device("meta"), silenced("transformers"):
        model = own_class(config).eval()
    if kind is not _Encoder:
        model.generation_config = copy.deepcopy(card.generation_config or model.generation_config)
        model.generation_config.cache_implementation = None  # The graph decides that.
        model.generation_config.use_cache = True
        model._decoder = Decoder(last, card)
    model._card, model._graphs, model.processor, model.close = card, graphs, card.processor, close
    return model


class _Running:
    _card: Card
    _graphs: Mapping[str, Graph]
    close: Callable[[], None]

    device = torch.device("cpu")
    dtype = torch.float32

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def text_for(self, sample: Any, **options: Any) -> str:
        """The text for one prompt or clip. `options` are `generate`'s."""
        card, model = self._card, cast(Any, self)
        if not card.gives_text:
            raise OptionError(f"{card.name} neither generates nor transcribes")
        [row] = read_samples(card, [sample], None)
        known = (main_input(card.architecture), "attention_mask")
        inputs = {name: torch.from_numpy(row[name])[None] for name in known if name in row}
        if not card.generates:
            return card.tokenizer.decode(model(**inputs).logits[0].argmax(-1))
        with silenced("transformers"):  # Its advice is about a call that the user did not write.
            tokens = model.generate(**inputs, **options)
        return card.tokenizer.decode(tokens[0], skip_special_tokens=True)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """The backend has placed the weights already."""
        return self

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise OptionError("this model holds no torch weights; save what calib.quantize returned")


class _Encoder(_Running):
    def forward(self, *main: Any, **inputs: Any) -> ModelOutput:
        known = (main_input(self._card.architecture), "attention_mask", "token_type_ids")
        return _encoded(self._card, self._graphs[names.MODEL], inputs | dict(zip(known, main)))  # noqa: B905

    def encode(self, texts: str | Sequence[str]) -> np.ndarray:
        """The embeddings of a sentence-transformers model, a row for each text."""
        graph = self._graphs[names.MODEL]
        if SENTENCE_EMBEDDING not in graph.outputs:
            raise OptionError(f"{self._card.name} has no pooling; it gives {list(graph.outputs)}")
        listed = [texts] if isinstance(texts, str) else list(texts)
        samples = list(read_samples(self._card, listed, None))
        if len(samples) != len(listed):
            raise DataError("A text has no tokens, and so no embedding.")
        batches = padded_batches(self._card, graph.inputs, iter(samples))
        embeddings = np.concatenate([graph(batch)[SENTENCE_EMBEDDING] for batch in batches])
        return embeddings[0] if isinstance(texts, str) else embeddings


class _Generator(_Running):
    _decoder: Decoder

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        use_cache: bool | None = None,
        token_type_ids: Any = None,
        **others: Any,
    ) -> ModelOutput:
        if token_type_ids is not None and token_type_ids.any():
            raise OptionError("the decoder's graph takes no token_type_ids")
        cache = others.get("past_key_values") if cache is None else cache
        cache = DynamicCache() if cache is None else cache
        given = _arrays(others, attention_mask=attention_mask, position_ids=position_ids)
        logits = _step(self._decoder, input_ids, given, cache)
        return _outputs(logits=logits, cache=None if use_cache is False else cache)


class _Translator(_Running):
    _decoder: Decoder

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        return _EncoderOf(self._card, self._graphs[names.ENCODER])

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        decoder_position_ids: Any = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        use_cache: bool | None = None,
        **others: Any,
    ) -> ModelOutput:
        if encoder_outputs is None:
            main = {} if input_ids is None else {main_input(self._card.architecture): input_ids}
            encoder_outputs = self.get_encoder()(attention_mask=attention_mask, **main, **others)
        if not any(names.CROSS in key for key in getattr(encoder_outputs, "keys", tuple)()):
            raise OptionError("encoder_outputs must be what this model's get_encoder() gave")
        if decoder_input_ids is None:
            raise OptionError("give decoder_input_ids, or call generate")
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if cache is None else cache
        given = _arrays(
            others, attention_mask=decoder_attention_mask, position_ids=decoder_position_ids
        )
        given |= for_decoder(
            _arrays({}, attention_mask=attention_mask), _arrays({}, **encoder_outputs)
        )
        logits = _step(self._decoder, decoder_input_ids, given, cache.self_attention_cache)
        # The graph reads these from the encoder's outputs. Whisper's generate looks for them here.
        cross = [x for key, x in encoder_outputs.items() if names.CROSS in key]
        _fill(cache.cross_attention_cache, cross)
        return _outputs(logits=logits, cache=None if use_cache is False else cache)


class _EncoderOf(torch.nn.Module):
    def __init__(self, card: Card, graph: Graph) -> None:
        super().__init__()
        self._card, self._graph, self.main_input_name = card, graph, main_input(card.architecture)

    def forward(self, *main: Any, **kwargs: Any) -> ModelOutput:
        """generate passes the mask only if it finds a parameter with the name `kwargs`."""
        known = (self.main_input_name, "attention_mask")
        return _encoded(self._card, self._graph, kwargs | dict(zip(known, main)))  # noqa: B905


def _encoded(card: Card, graph: Graph, inputs: dict[str, Any]) -> ModelOutput:
    arrays = _arrays(inputs, **inputs)
    if "input_ids" in arrays:
        card.check_length("The input", arrays["input_ids"].shape[-1], card.encoder_context)
    return _outputs(**{name: torch.from_numpy(x) for name, x in graph(arrays).items()})


def _step(decoder: Decoder, tokens: Any, given: Arrays, cache: Any) -> Any:
    """The logits. The cache is brought up to date."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        raise OptionError(f"the graph keeps a plain DynamicCache, not a {type(cache).__name__}")
    keys = [spec.name for spec in decoder.cache_specs]
    if cache.get_seq_length():
        tensors = (each for layer in cache.layers for each in (layer.keys, layer.values))
        given = given | {name: x.numpy() for name, x in zip(keys, tensors, strict=True)}
    outputs = decoder(np.asarray(tokens), given)
    present = (outputs[names.PRESENT + name.removeprefix(names.PAST)] for name in keys)
    _fill(cache, list(map(torch.from_numpy, present)))
    return torch.from_numpy(outputs["logits"])


def _fill(cache: Any, tensors: list[Any]) -> None:
    """With layers that keep every token, as the graph does even for a sliding window."""
    cache.layers = []
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        cache.layers.append(layer := DynamicLayer())
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values


def _arrays(options: Mapping[str, Any], /, **tensors: Any) -> Arrays:
    """The tensors that are given. An option that no graph can obey is refused."""
    for name in _NOT_IN_GRAPHS:
        if options.get(name) is not None and options[name] is not False:
            raise OptionError(f"a quantized graph cannot take {name}")
    kinds = torch.Tensor | np.ndarray | list
    return {name: np.asarray(x) for name, x in tensors.items() if isinstance(x, kinds)}


def _outputs(**fields: Any) -> ModelOutput:
    return ModelOutput({name: value for name, value in fields.items() if value is not None})
