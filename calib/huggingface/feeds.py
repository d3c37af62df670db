"""From texts or clips to the batches that each graph receives when the model is used."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from calib.data import DataLoader, as_loader
from calib.errors import DataError
from calib.graph import Model
from calib.huggingface import names
from calib.huggingface.answers import Answerer
from calib.huggingface.card import Card
from calib.huggingface.samples import LABELS, read_samples
from calib.huggingface.steps import (
    Arrays,
    Decoder,
    Graph,
    feed,
    float_graph,
    for_decoder,
    is_decoder,
    past_from,
)
from calib.huggingface.truth import with_truth
from calib.signature import TensorSpec

_TEXTS_IN_A_BATCH = 8
_TOKENS_IN_A_RUN = 256  # Of a decoder, whose logits take some 200 kB a token.
_RUNS_FOR_A_STEP = 4  # A step costs nearly as much as a prompt, and shows only one token.
_MOST_STEPS = 16
_LOGITS_IN_A_RUN = 2**26  # When evaluating, where a text should stay whole if it can.
NO_LABEL = -100  # As in torch and transformers.


def drawn(card: Card, data: Any, limit: int | None) -> Any:
    """The data in a form that can be used again. `limit` counts texts or clips."""
    if _is_for_the_graph(card, data):
        return as_loader(data, limit=limit)
    return list(read_samples(card, data, limit))


def feeds_for(
    card: Card,
    graphs: Mapping[str, Model],
    name: str,
    data: Any,
    limit: int | None = None,
    labelled: bool = True,
) -> Any:
    """Batches for the graph of this name: `labelled` ones to evaluate on, or to calibrate on."""
    if _is_for_the_graph(card, data):
        return as_loader(data, limit=limit)
    data = with_truth(card, data) if labelled and name == names.MODEL else data
    samples, model = read_samples(card, data, limit), graphs[name]
    if name == names.DECODER:
        return _after_encoder(card, graphs[names.ENCODER], model, samples)
    if is_decoder(model.inputs) and labelled:
        return _with_next_tokens(card, model, samples)
    if is_decoder(model.inputs):
        return _prompts_and_steps(card, model, [each["input_ids"] for each in samples])
    return padded_batches(card, model.inputs, samples, labelled and name == names.MODEL)


def _is_for_the_graph(card: Card, data: Any) -> bool:
    """A model that does not generate also takes tensors as any other does."""
    is_file = isinstance(data, str | os.PathLike) and Path(data).suffix in (".npy", ".npz")
    is_tensors = is_file or isinstance(data, DataLoader)
    if is_tensors and card.generates:
        raise DataError(f"{card.name} is calibrated as it generates, and so takes texts or clips.")
    return is_tensors


def padded_batches(
    card: Card, specs: Sequence[TensorSpec], samples: Iterator[Arrays], labelled: bool = False
) -> Iterator[Arrays]:
    """Texts come padded, as they will later. Clips come singly: many models take no mask."""
    pad = getattr(card.config, "pad_token_id", None)
    while rows := list(
        islice(samples, 1 if card.takes_audio or pad is None else _TEXTS_IN_A_BATCH)
    ):
        batch = {
            key: _stacked([row[key] for row in rows], pad if key == "input_ids" else 0)
            for key in rows[0].keys() - {LABELS}
        }
        if not card.takes_audio:
            batch["attention_mask"] = _stacked([np.ones_like(x["input_ids"]) for x in rows], 0)
        inputs = feed(specs, batch)
        if labelled and any(LABELS in row for row in rows):
            if not all(LABELS in row for row in rows):
                raise DataError("Only some of the samples have a label that the model could give.")
            inputs[LABELS] = np.array([row[LABELS] for row in rows])
        yield inputs


def _stacked(rows: list[np.ndarray], fill: Any) -> np.ndarray:
    if len(rows) == 1:
        return rows[0][None]
    longest = max(map(len, rows))
    return np.stack([np.pad(x, (0, longest - len(x)), constant_values=fill) for x in rows])


def _prompts_and_steps(card: Card, model: Model, texts: list[np.ndarray]) -> Iterator[Arrays]:
    """Every token is fed once. The last token of some texts comes as a step after the others."""
    batches = list(_of_equal_lengths(texts))
    stride = max(_RUNS_FOR_A_STEP, -(-len(batches) // _MOST_STEPS))
    cache = [spec.name for spec in model.outputs if spec.name.startswith(names.PRESENT)]
    steps: list[Arrays] = []
    with float_graph(model, cache) as graph:
        decoder = Decoder(graph, card)
        for number, tokens in enumerate(reversed(batches)):
            kept = steps if number % stride == 0 else None
            yield from _runs(card, graph, decoder, tokens, {}, kept, _TOKENS_IN_A_RUN)
    yield from steps


def _with_next_tokens(card: Card, model: Model, samples: Iterator[Arrays]) -> Iterator[Arrays]:
    """The texts in their order. Each position's label is the token after it."""
    vocabulary = card.config.get_text_config(decoder=True).vocab_size
    most = max(_TOKENS_IN_A_RUN, _LOGITS_IN_A_RUN // vocabulary)
    cache = [spec.name for spec in model.outputs if spec.name.startswith(names.PRESENT)]
    with float_graph(model, cache) as graph:
        decoder = Decoder(graph, card)
        for tokens in (each["input_ids"] for each in samples):
            labels = np.append(tokens[1:], NO_LABEL)[None]
            for inputs in _runs(card, graph, decoder, tokens[None], {}, None, most):
                own, labels = np.split(labels, [inputs["input_ids"].shape[1]], axis=1)
                yield inputs | {LABELS: own}


def _of_equal_lengths(texts: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Batches that need no padding, from the shortest texts to the longest."""
    for length, equals in groupby(sorted(texts, key=len), key=len):
        while rows := list(islice(equals, max(_TOKENS_IN_A_RUN // length, 1))):
            yield np.stack(rows)


def _runs(
    card: Card,
    graph: Graph,
    decoder: Decoder,
    tokens: np.ndarray,
    given: Arrays,
    steps: list[Arrays] | None,
    most: int,
) -> Iterator[Arrays]:
    """The feeds for a prompt, in pieces if it is long. Its last token goes to `steps`, if given."""
    length = tokens.shape[1]
    if card.takes_one_token:
        stride = -(-length // _RUNS_FOR_A_STEP) if given else 1  # Each holds the encoder's keys.
        yield from (
            inputs for inputs, _ in islice(decoder.single_steps(tokens, given), 0, None, stride)
        )
        return
    end = length - 1 if steps is not None and length > 1 else length
    for start in range(0, end, most):
        stop = min(start + most, end)
        inputs = decoder.feed(tokens[:, start:stop], given)
        yield inputs
        if stop < length:
            given = given | past_from(graph(inputs))
    if steps is not None and end < length:
        steps.append(decoder.feed(tokens[:, end:], given))


def _after_encoder(
    card: Card, encoder: Model, model: Model, samples: Iterator[Arrays]
) -> Iterator[Arrays]:
    """The float model answers each sample, and the decoder is fed its own answer."""
    with float_graph(encoder) as encode, float_graph(model) as graph:
        decoder, answer = Decoder(graph, card), Answerer(card, encode, graph)
        rows = _single_rows(padded_batches(card, encoder.inputs, samples))
        for number, inputs in enumerate(rows):
            encoded = encode(inputs)
            tokens, given = answer(inputs, encoded), for_decoder(inputs, encoded)
            has_step = number % _RUNS_FOR_A_STEP == 0 and number < _RUNS_FOR_A_STEP * _MOST_STEPS
            steps: list[Arrays] = []
            kept = steps if has_step else None
            yield from _runs(card, graph, decoder, tokens, given, kept, _TOKENS_IN_A_RUN)
            yield from steps


def _single_rows(batches: Iterable[Arrays]) -> Iterator[Arrays]:
    """Each keeps the padding that it had in its batch."""
    for batch in batches:
        for row in range(len(next(iter(batch.values())))):
            yield {name: values[row : row + 1] for name, values in batch.items()}
