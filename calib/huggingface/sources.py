"""Telling a Hugging Face model from other sources, and loading it once."""

import os
import re
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.errors import ModelError
from calib.files import note_inputs
from calib.graph.storage import root_cause
from calib.huggingface import modules, optimum
from calib.huggingface.card import Card, read_card
from calib.huggingface.pretrained import Pretrained
from calib.huggingface.steps import is_decoder

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(
    r".*\.(bin|calib|data|h5|json|np[yz]|onnx|ort|pb|pt[2h]?|safetensors|so|tflite|txt|xml)", re.I
)
_TORCH_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")

# An export takes up to minutes, and `quantize` and `compare` are given the same source again.
_BY_MODULE: weakref.WeakKeyDictionary[Any, tuple[object, Pretrained]] = weakref.WeakKeyDictionary()
_LAST_BY_PLACE: dict[object, Pretrained] = {}


def load(source: Any, processor: Any = None) -> Pretrained:
    """Export or read a Hugging Face model, with its KV cache if it generates.

    Args:
        source: A name on the hub, a folder that transformers, sentence-transformers or Optimum
            wrote, or a model of the first two.
        processor: Its tokenizer or processor. By default, the one under the model's name.
    """
    if isinstance(source, Pretrained):
        return _with_processor(source, processor)
    if is_module(source):
        state, last = _BY_MODULE.get(source, (None, None))
        if last is None or state != modules.state_of(source):
            earlier = last and last.card.processor
            card = modules.card_of(source, earlier if processor is None else processor)
            last = Pretrained(card, modules.export_graphs(source, card))
            state = modules.state_of(source)
        _BY_MODULE[source] = state, _with_processor(last, processor)
        return _BY_MODULE[source][1]
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            "a Hugging Face model is a name, a folder, or a model of transformers or "
            f"sentence-transformers, not {type(source).__name__}"
        )
    version = _version(source)
    if version not in _LAST_BY_PLACE:
        _LAST_BY_PLACE.clear()
        _LAST_BY_PLACE[version] = _from_place(os.fspath(source), processor)
    _LAST_BY_PLACE[version] = _with_processor(_LAST_BY_PLACE[version], processor)
    return _LAST_BY_PLACE[version]


def is_module(source: object) -> bool:
    """Whoever holds such a model has imported its library."""
    if modules.is_sentence_model(source):
        return True
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(source, modeling.PreTrainedModel)


def is_named(source: object) -> bool:
    """Whether the source can only be a Hugging Face model, whatever the data is."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Pretrained)
    if os.path.lexists(source):
        return any(Path(source, name).is_file() for name in ("config.json", "modules.json"))
    is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
    return bool(is_name) and not _FILE_NAME.fullmatch(str(source))


def _with_processor(model: Pretrained, processor: Any) -> Pretrained:
    if processor is None:
        return model
    return replace(model, card=replace(model.card, processor=processor))


def _version(place: Any) -> object:
    """What changes when a folder's files do."""
    if not Path(place).is_dir():
        return str(place)
    files = sorted(file for pattern in ("*", "*/*") for file in Path(place).resolve().glob(pattern))
    read = [file for file in files if file.is_file() and file.suffix != ".calib"]
    note_inputs(file for file in read if file.name == "config.json")
    return tuple((file, file.stat().st_mtime_ns, file.stat().st_size) for file in read)


def _from_place(place: str, processor: Any) -> Pretrained:
    card, folder = read_card(place, processor), Path(place)
    if folder.is_dir() and not any(next(folder.glob(each), None) for each in _TORCH_WEIGHTS):
        return _from_graphs(folder, card)
    try:
        module = modules.from_pretrained(place, card)
    except ModelError:
        raise
    except Exception as error:  # The hub's client and the libraries raise many kinds.
        if not folder.is_dir() and (downloaded := optimum.download(place)):
            return _from_graphs(downloaded, card)
        raise ModelError(f"cannot load {place}: {root_cause(error)}") from error
    card = replace(modules.card_of(module, processor or card.processor), name=card.name)
    return Pretrained(card, modules.export_graphs(module, card))


def _from_graphs(folder: Path, card: Card) -> Pretrained:
    graphs = optimum.read_graphs(folder, card)
    if not any(is_decoder(each.inputs) for each in graphs.values()):
        card = replace(card, generation_config=None)  # It was exported without its head.
    return Pretrained(replace(card, takes_one_token=optimum.takes_one_token(graphs, card)), graphs)
