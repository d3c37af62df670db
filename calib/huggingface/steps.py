"""Running a graph by the names of its tensors, and a decoder from one step to the next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from calib.errors import DataError, ModelError
from calib.graph import Model
from calib.graph.session import Session
from calib.huggingface import names
from calib.huggingface.card import Card
from calib.signature import TensorSpec

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Graph:
    """A graph that is ready to run, in float or on any backend."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[str]
    run: Callable[[list[np.ndarray]], Sequence[np.ndarray]]

    def __call__(self, given: Mapping[str, np.ndarray]) -> Arrays:
        results = self.run(list(feed(self.inputs, given).values()))
        return dict(zip(self.outputs, results, strict=True))


@contextmanager
def float_graph(model: Model, outputs: Sequence[str] | None = None) -> Iterator[Graph]:
    outputs = outputs or [spec.name for spec in model.outputs]
    with Session(model.onnx, outputs) as session:
        yield Graph(model.inputs, outputs, session)


def feed(specs: Sequence[TensorSpec], given: Mapping[str, np.ndarray]) -> Arrays:
    """Just the graph's inputs. Without a mask all tokens count, and without types all are 0."""
    arrays = dict(given)
    tokens = arrays.get("input_ids", arrays.get("input_values"))
    if tokens is not None:
        arrays.setdefault("attention_mask", np.ones(tokens.shape, np.int64))
        arrays.setdefault("token_type_ids", np.zeros(tokens.shape, np.int64))
        arrays.setdefault("position_ids", _positions(arrays["attention_mask"]))
    if missing := [spec.name for spec in specs if spec.name not in arrays]:
        raise DataError(f"The model's input {missing[0]!r} is missing; got {list(given)}.")
    return {spec.name: np.ascontiguousarray(arrays[spec.name], spec.dtype) for spec in specs}


def is_decoder(inputs: Sequence[TensorSpec]) -> bool:
    return any(spec.name.startswith(names.PAST) for spec in inputs)


def past_from(outputs: Mapping[str, np.ndarray]) -> Arrays:
    """The keys and values among a graph's outputs, under the names that a decoder takes them by."""
    return {names.past_of(key): x for key, x in outputs.items() if key.startswith(names.PRESENT)}


def for_decoder(encoder_inputs: Mapping[str, np.ndarray], encoded: Arrays) -> Arrays:
    """What the decoder receives from the encoder."""
    states = encoded["last_hidden_state"]
    mask = encoder_inputs.get("attention_mask", np.ones(states.shape[:2], np.int64))
    return {"encoder_hidden_states": states, "encoder_attention_mask": mask, **past_from(encoded)}


class Decoder:
    """Gives the logits for new tokens, and the keys and values of all tokens so far."""

    def __init__(self, graph: Graph, card: Card, one_token: bool | None = None) -> None:
        self._graph, self._card, self._context = graph, card, card.decoder_context
        self._one_token = card.takes_one_token if one_token is None else one_token
        self._takes = {spec.name for spec in graph.inputs}
        self.cache_specs = [
            spec
            for spec in graph.inputs
            if spec.name.startswith(names.PAST) and names.CROSS not in spec.name
        ]
        for spec in self.cache_specs:
            if [isinstance(size, int) for size in spec.shape or ()][1:] != [True, False, True]:
                raise ModelError(
                    f"the cache of {card.name} is not [batch, heads, tokens, head size]: "
                    f"{spec.name!r} is {spec}"
                )

    def __call__(self, tokens: np.ndarray, given: Mapping[str, np.ndarray]) -> Arrays:
        """`given` may hold the past, a mask for it and the tokens, positions, and the encoder's."""
        inputs = self.feed(tokens, given)
        if not self._one_token or tokens.shape[1] == 1:
            return self._graph(inputs)
        logits, outputs = [], {}
        for step in self.single_steps(tokens, given):
            logits.append((outputs := step[1])["logits"])
        return outputs | {"logits": np.concatenate(logits, axis=1)}

    def single_steps(
        self, tokens: np.ndarray, given: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[Arrays, Arrays]]:
        """The inputs and outputs for each of the tokens in turn."""
        whole = self._completed(tokens, given)
        start = whole["attention_mask"].shape[1] - tokens.shape[1]
        outputs: Arrays = {}
        for at in range(tokens.shape[1]):
            step = whole | past_from(outputs)
            step["attention_mask"] = whole["attention_mask"][:, : start + at + 1]
            step["position_ids"] = whole["position_ids"][:, at : at + 1]
            inputs = self.feed(tokens[:, at : at + 1], step)
            yield inputs, (outputs := self._graph(inputs))

    def feed(self, tokens: np.ndarray, given: Mapping[str, np.ndarray]) -> Arrays:
        """The graph's inputs."""
        return feed(self._graph.inputs, self._completed(tokens, given))

    def _completed(self, tokens: np.ndarray, given: Mapping[str, np.ndarray]) -> Arrays:
        batch, length = tokens.shape
        if not length:
            raise DataError("The prompt has no tokens.")
        arrays = dict(given) | {"input_ids": tokens}
        for spec in self.cache_specs:
            if spec.name not in arrays:
                _, heads, _, size = spec.shape or ()
                arrays[spec.name] = np.zeros((batch, int(heads), 0, int(size)), spec.dtype)
        total = arrays[self.cache_specs[0].name].shape[2] + length
        mask = arrays.setdefault("attention_mask", np.ones((batch, total), np.int64))
        if mask.shape != (batch, total):
            raise DataError(f"The attention mask is {list(mask.shape)}, not {[batch, total]}.")
        if "attention_mask" not in self._takes and not mask.all():
            raise DataError(f"The decoder of {self._card.name} takes no mask, and so no padding.")
        positions = arrays.setdefault("position_ids", _positions(mask)[:, -length:])
        arrays["cache_position"] = np.arange(total - length, total)
        reach = int(positions.max()) + 1 if "position_ids" in self._takes else total
        self._card.check_length("The prompt, with what was generated,", reach, self._context)
        return arrays


def _positions(mask: np.ndarray) -> np.ndarray:
    return np.maximum(mask.cumsum(axis=1) - 1, 0)
