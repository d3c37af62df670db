"""A Hugging Face model, quantized for one backend."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from calib.errors import OptionError
from calib.files import PathLike
from calib.huggingface import Pretrained, folder
from calib.plan.plan import Plan

if TYPE_CHECKING:
    from calib.backends.quantized import QuantizedModel


class QuantizedPretrained:
    """Call `generate`, run it with `open`, or write it out with `save`. Get one from `quantize`.

    Attributes:
        graphs: A `QuantizedModel` for `"model"`, or for `"encoder_model"` and `"decoder_model"`.
        processor: The model's tokenizer or processor.
    """

    def __init__(self, model: Pretrained, graphs: Mapping[str, QuantizedModel]) -> None:
        self.graphs, self.processor = dict(graphs), model.card.processor
        self._card = model.card
        self._outputs = {name: [x.name for x in model.graphs[name].outputs] for name in graphs}

    @property
    def plan(self) -> Plan | None:
        """The plan of a model that has one graph."""
        return self._only_graph("a plan").plan

    def open(self, threads: int | None = None) -> Any:
        """Build the graphs, as a model of the same transformers class. Use it in a `with` block.

        It is called and generates as the float model does. One of sentence-transformers also has
        `encode(texts)`.
        """
        openers = {
            name: (partial(graph.open, threads), self._outputs[name])
            for name, graph in self.graphs.items()
        }
        return folder.open_graphs(self._card, openers)

    def generate(self, *inputs: Any, **options: Any) -> Any:
        """transformers' own `generate`, on a build that is kept for the next call."""
        if not hasattr(self._opened, "generate"):
            raise OptionError(f"{self._card.name} does not generate; call what open() gives")
        return self._opened.generate(*inputs, **options)

    def save(self, path: PathLike) -> None:
        """Write a folder for `calib.huggingface.open_folder`, with a file to deploy for each graph.

        Given a file name, such as `model.onnx`, it writes only the graph.
        """
        if folder.is_file_name(path):
            self._only_graph("a file").save(path)
            return
        backend = next(iter(self.graphs.values()))._backend.name
        with folder.writing(path, self._card, backend) as (scratch, entries):
            for name, graph in self.graphs.items():
                file = name + folder.SUFFIXES.get(backend, ".onnx")
                graph.save(scratch / file)
                entries[name] = folder.describe_graph(file, graph._program, self._outputs[name])

    @cached_property
    def _opened(self) -> Any:
        return self.open()

    def _only_graph(self, what: str) -> QuantizedModel:
        first, *others = self.graphs.values()
        if others:
            raise OptionError(
                f"{self._card.name} has {what} for each of its graphs; save it to a folder, or "
                "choose one: " + " or ".join(f"quantized.graphs[{x!r}]" for x in self.graphs)
            )
        return first

    def __str__(self) -> str:
        if len(self.graphs) == 1:
            return str(*self.graphs.values())
        return "\n".join(f"{name}: {graph}" for name, graph in self.graphs.items())
