"""The folder of a quantized model: each graph's deployable, the configurations and a manifest."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calib.errors import CalibError, ModelError, OptionError
from calib.files import PathLike, read_json, write_json
from calib.files.paths import SCRATCH_PREFIX
from calib.files.switch import flush, move_in
from calib.huggingface.card import Card, read_card
from calib.huggingface.steps import Graph
from calib.interface import lookup
from calib.interface.base import Program, Runner
from calib.signature import ShapeRange, TensorSpec

FORMAT, VERSION = "calib-pretrained", 1
MANIFEST = "calib.json"
SUFFIXES = {"openvino": ".xml", "relay": ".so", "tvm": ".so"}  # Other backends save ONNX.
_SETTINGS = ("name", "max_tokens", "prompt", "takes_one_token")

Opener = Callable[[], Runner]


def open_folder(path: PathLike) -> Any:
    """Open a quantized model that was saved to a folder, on the backend that it was made for.

    The result is what `QuantizedPretrained.open` gives. Neither the float model nor its
    calibration is needed.
    """
    folder = Path(path)
    saved = _manifest(folder)
    try:
        backend = lookup.backend(saved["backend"])
        programs = {name: _program(folder, entry) for name, entry in saved["graphs"].items()}
        outputs = {name: list(entry["outputs"]) for name, entry in saved["graphs"].items()}
        settings = {key: saved[key] for key in _SETTINGS}
    except (AttributeError, KeyError, TypeError) as error:
        raise ModelError(f"{folder / MANIFEST} is damaged: {error!r}") from error
    backend.require()
    openers = {
        name: (lambda each=each: backend.open_saved(each, each.graph), outputs[name])
        for name, each in programs.items()
    }
    return open_graphs(replace(read_card(folder), **settings), openers)


def open_graphs(card: Card, graphs: Mapping[str, tuple[Opener, Sequence[str]]]) -> Any:
    """A transformers model that runs on these. Each comes with the names of its outputs."""
    from calib.huggingface.running import running_model

    with ExitStack() as runners:
        opened = {}
        for name, (opener, outputs) in graphs.items():
            runner = runners.enter_context(opener())
            opened[name] = Graph(runner.inputs, outputs, runner)
        model = running_model(card, opened)
        model.close = runners.pop_all().close
    return model


def describe_graph(file: str, program: Program, outputs: Sequence[str]) -> dict[str, Any]:
    inputs = [
        {"name": x.name, "dtype": x.dtype.name, "shape": x.shape, "seen": program.shapes[x.name]}
        for x in program.inputs
    ]
    return {"file": file, "target": program.target, "inputs": inputs, "outputs": list(outputs)}


def is_file_name(path: PathLike) -> bool:
    return Path(path).suffix in (".onnx", *SUFFIXES.values()) and not Path(path).is_dir()


def check_folder(path: PathLike) -> list[str]:
    """The files of an earlier save, which the next replaces. A folder of others is refused."""
    folder = Path(path)
    if not folder.resolve().parent.is_dir():
        raise CalibError(f"cannot write {path}: there is no folder {folder.parent}")
    if (folder / MANIFEST).is_file():
        return [Path(name).name for name in _manifest(folder).get("files", ())]
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OptionError(
            f"cannot write {path}: it is not an empty folder, nor one that calib saved a model to"
        )
    return []


@contextmanager
def writing(path: PathLike, card: Card, backend: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Give a scratch folder for the graphs, and a dict for `describe_graph`'s entries.

    Nothing at `path` changes unless the block succeeds.
    """
    folder, earlier = Path(path), check_folder(path)
    graphs: dict[str, Any] = {}
    try:
        beside = folder if folder.is_dir() else folder.parent
        with tempfile.TemporaryDirectory(None, SCRATCH_PREFIX, beside) as name:
            scratch = Path(name)
            yield scratch, graphs
            _write_card(card, scratch)
            files = sorted(scratch.iterdir())
            content = {"backend": backend, "graphs": graphs, "files": [x.name for x in files]}
            content |= {key: getattr(card, key) for key in _SETTINGS}
            write_json(scratch / MANIFEST, FORMAT, VERSION, content)
            for file in filter(Path.is_file, files):
                flush(file)
            folder.mkdir(exist_ok=True)
            move_in([*files, scratch / MANIFEST], folder)
        for stale in set(earlier) - {file.name for file in files}:
            (folder / stale).unlink(missing_ok=True)
    except OSError as error:
        raise CalibError(f"cannot write {path}: {error.strerror or error}") from error


def _write_card(card: Card, folder: Path) -> None:
    config = copy.deepcopy(card.config)
    config.architectures = [card.architecture.__name__]
    config.to_json_file(folder / "config.json")
    if card.generation_config is not None:
        # Its `save_pretrained` refuses settings that go unused, which many published models have.
        card.generation_config.to_json_file(folder / "generation_config.json")
    if card.processor is not None:
        card.processor.save_pretrained(folder)


def _manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise ModelError(f"{folder} is not the folder of a quantized model: it has no {MANIFEST}")
    return read_json(folder / MANIFEST, FORMAT, VERSION, "model manifest")


def _program(folder: Path, entry: dict[str, Any]) -> Program:
    inputs = entry["inputs"]
    specs = tuple(TensorSpec(x["name"], np.dtype(x["dtype"]), tuple(x["shape"])) for x in inputs)
    shapes = {x["name"]: ShapeRange(*map(tuple, x["seen"])) for x in inputs}
    if not (file := folder / Path(entry["file"]).name).is_file():
        raise ModelError(f"{file} is missing")
    return Program(file, "int8", specs, shapes, entry["target"])
