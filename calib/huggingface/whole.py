"""An encoder and its decoder as one model, whose output is its text or its next tokens' logits."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calib.errors import OptionError
from calib.graph import Model
from calib.huggingface import names
from calib.huggingface.answers import Answerer
from calib.huggingface.card import Card
from calib.huggingface.feeds import padded_batches
from calib.huggingface.samples import LABELS, read_samples
from calib.huggingface.steps import Arrays, Decoder, Graph, float_graph, for_decoder
from calib.huggingface.truth import with_truth
from calib.logs import silenced
from calib.signature import TensorSpec

_TOKENS = "decoder_input_ids"
_MOST_NEW_TOKENS = 224  # Whisper's own limit for its 30 s.


@dataclass(frozen=True, eq=False)
class Whole:
    """It has the members of a `Model` that a comparison reads."""

    card: Card
    graphs: Mapping[str, Model] = field(repr=False)
    writes: bool  # Whether it generates. If not, its decoder is fed a whole answer at once.
    options: Mapping[str, Any]  # For `generate`.
    module = None

    @property
    def name(self) -> str:
        return self.card.name

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        encoder = self.graphs[names.ENCODER].inputs
        tokens = TensorSpec(_TOKENS, np.dtype(np.int64), ((encoder[0].shape or "?")[0], "answer"))
        return encoder if self.writes else (*encoder, tokens)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        name, kind = ("text", str) if self.writes else ("logits", np.float32)
        return (TensorSpec(name, np.dtype(kind), None),)

    def feeds(self, data: Any, limit: int | None) -> Iterator[Arrays]:
        """One sample at a time, since an answer ends where it will."""
        encoder = self.graphs[names.ENCODER]
        samples = read_samples(self.card, with_truth(self.card, data), limit)
        batches = (
            next(padded_batches(self.card, encoder.inputs, iter([x]), True)) for x in samples
        )
        return batches if self.writes else self._with_answers(batches)

    def running_on(self, graphs: Mapping[str, Graph]) -> Callable[[Arrays], np.ndarray]:
        """The function from the inputs to the output."""
        if self.writes:
            return self._generating_on(graphs)
        decoder = Decoder(graphs[names.DECODER], self.card)

        def logits(inputs: Arrays) -> np.ndarray:
            given = for_decoder(inputs, graphs[names.ENCODER](inputs))
            return decoder(inputs[_TOKENS], given)["logits"]

        return logits

    def _generating_on(self, graphs: Mapping[str, Graph]) -> Callable[[Arrays], np.ndarray]:
        import torch

        from calib.huggingface.running import running_model

        model, context = running_model(self.card, graphs), self.card.decoder_context
        most = min(_MOST_NEW_TOKENS, context // 2) if context else _MOST_NEW_TOKENS
        options = {"do_sample": False, "max_new_tokens": most, "min_length": 0, **self.options}

        def texts(inputs: Arrays) -> np.ndarray:
            tensors = {name: torch.tensor(values) for name, values in inputs.items()}
            try:
                with silenced("transformers"):
                    tokens = model.generate(**tensors, **options)
                    decoded = self.card.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            except (TypeError, ValueError) as error:
                if not self.options:
                    raise
                raise OptionError(f"cannot generate with {dict(self.options)}: {error}") from error
            return np.array([text.strip() for text in decoded])

        return texts

    def _with_answers(self, batches: Iterator[Arrays]) -> Iterator[Arrays]:
        """The decoder is fed the true answer if there is one, and else the float model's."""
        encoder, decoder = (self.graphs[name] for name in (names.ENCODER, names.DECODER))
        with float_graph(encoder) as encode, float_graph(decoder) as decode:
            answerer = Answerer(self.card, encode, decode)
            for batch in batches:
                target = batch.pop(LABELS, None)
                if target is None or self.card.takes_audio:
                    yield batch | {_TOKENS: answerer(batch, encode(batch))}
                else:
                    labels = np.array([self.card.tokenizer(text_target=str(target[0])).input_ids])
                    yield batch | {_TOKENS: answerer.leading_to(labels), LABELS: labels}
