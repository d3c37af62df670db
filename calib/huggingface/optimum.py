"""Reading a folder that Optimum exported, into the graphs that calib's own export gives."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.errors import ModelError
from calib.graph import Model
from calib.graph.editing import name_of, operator
from calib.graph.model import normalised
from calib.graph.storage import read_onnx
from calib.huggingface import names
from calib.huggingface.card import Card
from calib.huggingface.steps import Decoder, float_graph, is_decoder
from calib.huggingface.tidy import drop_unread_inputs

_MERGED, _WITH_PAST = "decoder_model_merged", "decoder_with_past_model"
_STEMS = (names.MODEL, names.ENCODER, names.DECODER, _MERGED, _WITH_PAST)
_SWITCH = "use_cache_branch"


def download(name: str) -> Path | None:
    """The float graphs of a model on the hub, if it has any."""
    from huggingface_hub import snapshot_download

    patterns = [f"{folder}{stem}.onnx*" for folder in ("", "onnx/") for stem in _STEMS]
    with suppress(Exception):  # The caller has an earlier error to tell.
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        return folder if _files(folder) else None
    return None


def read_graphs(folder: Path, card: Card) -> dict[str, Model]:
    if not (files := _files(folder)):
        listed = ", ".join(f"{stem}.onnx" for stem in _STEMS)
        raise ModelError(f"{folder} holds no weights for transformers, and none of {listed}")
    if names.MODEL in files:
        graph = read_onnx(files[names.MODEL])
        inputs, outputs = (
            [name_of(v) for v in x] for x in (graph.graph.inputs, graph.graph.outputs)
        )
        if any(name.startswith(names.PAST) for name in inputs):
            graph = _for_steps(graph)
        elif "logits" in outputs and card.generates:
            raise _no_cache(folder)
        return {names.MODEL: normalised(card.name, graph)}
    if files.keys() == {names.ENCODER}:
        raise ModelError(f"{folder} holds an encoder, but not its decoder")
    decoder = _for_steps(_read_decoder(folder, files, with_past=True))
    if not card.config.is_encoder_decoder:
        return {names.MODEL: normalised(card.name, decoder)}
    if names.ENCODER not in files:
        raise ModelError(f"{folder} holds a decoder, but no {names.ENCODER}.onnx")
    encoder = read_onnx(files[names.ENCODER])
    _append_cross_keys(encoder, _read_decoder(folder, files, with_past=False))
    graphs = {names.ENCODER: encoder, names.DECODER: decoder}
    return {name: normalised(f"{card.name} {name}", graph) for name, graph in graphs.items()}


def takes_one_token(graphs: dict[str, Model], card: Card) -> bool:
    """A decoder that was traced on one token may lack the causal mask that several need."""
    *_, model = graphs.values()
    if not is_decoder(model.inputs):
        return False
    random, tokens = np.random.default_rng(0), np.array([[4, 5, 6]])
    encoded = {
        spec.name: np.asarray(
            random.normal(size=shape) if spec.dtype.kind == "f" else np.ones(shape), spec.dtype
        )
        for spec in model.inputs
        if "encoder" in spec.name
        for shape in [[size if isinstance(size, int) else 1 for size in spec.shape or ()]]
    }
    with float_graph(model) as graph:
        singly = Decoder(graph, card, one_token=True)(tokens, given=encoded)["logits"]
        try:
            whole = Decoder(graph, card, one_token=False)(tokens, given=encoded)["logits"]
        except ModelError:
            return True
    return whole.shape != singly.shape or not np.allclose(whole, singly, 0, 1e-3 * singly.std())


def _files(folder: Path) -> dict[str, Path]:
    paths = [place / f"{stem}.onnx" for place in (folder / "onnx", folder) for stem in _STEMS]
    return {path.stem: path for path in paths if path.is_file()}


def _no_cache(folder: Path) -> ModelError:
    return ModelError(
        f"the decoder in {folder} has no KV cache. Export it again, with a task that ends in "
        "-with-past"
    )


def _read_decoder(folder: Path, files: dict[str, Path], with_past: bool) -> ir.Model:
    if _MERGED in files:
        return _branch(read_onnx(files[_MERGED]), with_past)
    if _WITH_PAST not in files:
        raise _no_cache(folder)
    if not with_past and names.DECODER not in files:
        raise ModelError(f"{folder} holds {_WITH_PAST}.onnx, but no {names.DECODER}.onnx")
    return read_onnx(files[_WITH_PAST if with_past else names.DECODER])


def _branch(model: ir.Model, with_past: bool) -> ir.Model:
    """A merged decoder is an If between two graphs. Put one of them in its place."""
    graph = model.graph
    switches = [value for value in graph.inputs if value.name == _SWITCH]
    for choice in [node for value in switches for node in value.consumers()]:
        if operator(choice) != "If":
            raise ModelError(f"{_SWITCH} is read by a {choice.op_type}, and not only by an If")
        branch = choice.attributes["then_branch" if with_past else "else_branch"].as_graph()
        nodes, results = list(branch), list(branch.outputs)
        branch.outputs.clear()
        branch.remove(nodes)
        for name in list(branch.initializers):
            graph.register_initializer(branch.initializers.pop(name))
        graph.insert_before(choice, nodes)
        ir.convenience.replace_all_uses_with(choice.outputs, results, replace_graph_outputs=True)
        graph.remove(choice, safe=True)
        for old, new in zip(choice.outputs, results, strict=True):
            new.name, new.type = old.name, old.type
    cleared = model.clone()  # The other branch still counts as a reader of the weights.
    drop_unread_inputs(cleared.graph)
    return cleared


def _for_steps(model: ir.Model) -> ir.Model:
    """The graph with calib's names for its axes, and without copies of cross-attention's keys."""
    graph = model.graph
    if any(value.name == _SWITCH for value in graph.inputs):
        return _for_steps(_branch(model, with_past=True))
    for value in [each for each in graph.outputs if names.CROSS in name_of(each)]:
        graph.outputs.remove(value)
    drop_unread_inputs(graph)
    for value in graph.inputs:
        axes = names.decoder_axes(name_of(value))
        value.shape = ir.Shape(
            size if isinstance(size, int) else axes.get(axis, size)
            for axis, size in enumerate(value.shape or ())
        )
    for value in (each for node in graph for each in node.outputs):
        value.shape = None  # In Optimum's words for the axes, and for one token.
    return model


def _reads_batch_size(node: ir.Node) -> bool:
    def is_first_size(reader: ir.Node) -> bool:
        last = reader.inputs[-1]
        index = None if last is None else ir.convenience.get_const_tensor(last)
        return operator(reader) == "Gather" and index is not None and not index.numpy().any()

    return operator(node) == "Shape" and all(map(is_first_size, node.outputs[0].consumers()))


def _append_cross_keys(encoder: ir.Model, first_step: ir.Model) -> None:
    """Have the encoder make cross-attention's keys and values, as the first step did."""
    part, graph = first_step.graph, encoder.graph
    keys = [value for value in part.outputs if names.CROSS in name_of(value)]
    part.outputs.clear()
    part.outputs.extend(keys)
    states = [value for value in part.inputs if value.name == "encoder_hidden_states"]
    for node in filter(_reads_batch_size, part) if states else ():
        node.replace_input_with(0, states[0])  # And not of the decoder's own states.
    drop_unread_inputs(part)
    if not keys or list(part.inputs) != states:
        raise ModelError("the decoder makes no keys and values from the encoder's states alone")
    nodes, weights = list(part), list(part.initializers.values())
    part.outputs.clear()
    part.initializers.clear()
    part.remove(nodes)
    states[0].replace_all_uses_with(graph.outputs[0])
    for node in nodes:
        node.name = f"cross/{node.name}"
    for value in (*weights, *(v for node in nodes for v in node.outputs if v not in keys)):
        value.name = f"cross/{value.name}"
    for value in weights:
        graph.register_initializer(value)
    graph.extend(nodes)
    graph.outputs[0].name = "last_hidden_state"
    graph.outputs.extend(keys)
    for value in (each for node in nodes for each in node.outputs):
        value.shape = None
