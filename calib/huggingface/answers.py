"""What an encoder-decoder's decoder is fed while the library generates."""

from typing import Any

import numpy as np

from calib.huggingface import names
from calib.huggingface.card import Card
from calib.huggingface.steps import Arrays, Graph
from calib.logs import silenced

_MOST_NEW_TOKENS = 48


class Answerer:
    """Finds the tokens that `generate` feeds the decoder. They are more than it may return."""

    def __init__(self, card: Card, encoder: Graph, decoder: Graph) -> None:
        from calib.huggingface.running import running_model

        self._decoder = decoder
        self._encoded: Arrays = {}
        self._fed: list[np.ndarray] = []
        graphs = {
            names.ENCODER: Graph(encoder.inputs, encoder.outputs, self._encode),
            names.DECODER: Graph(decoder.inputs, decoder.outputs, self._decode),
        }
        self._model = running_model(card, graphs)
        self._most = min(_MOST_NEW_TOKENS, (card.decoder_context or 2 * _MOST_NEW_TOKENS) // 2)

    def __call__(self, inputs: Arrays, encoded: Arrays) -> np.ndarray:
        import torch

        self._encoded = encoded
        tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "min_length": 0}
        with silenced("transformers"):
            self._model.generate(**tensors, **greedy, max_new_tokens=self._most)
        return np.concatenate(self._fed, axis=1)

    def leading_to(self, answer: np.ndarray) -> np.ndarray:
        """The tokens after which those of `answer` should come, one for one."""
        import torch

        if shift := getattr(self._model, "prepare_decoder_input_ids_from_labels", None):
            return np.asarray(shift(labels=torch.from_numpy(answer)))
        start = self._model.generation_config.decoder_start_token_id
        return np.insert(answer[:, :-1], 0, start, axis=1)

    def _encode(self, _: list[np.ndarray]) -> list[np.ndarray]:
        return list(self._encoded.values())

    def _decode(self, inputs: list[np.ndarray]) -> Any:
        named = {spec.name: x for spec, x in zip(self._decoder.inputs, inputs, strict=True)}
        if any(key.startswith(names.PAST) and not x.shape[2] for key, x in named.items()):
            self._fed = []  # An earlier call only told the language.
        self._fed.append(named["input_ids"])
        return self._decoder.run(inputs)
