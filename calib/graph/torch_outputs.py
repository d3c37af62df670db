"""The tensors that a torch module returns, and the names that it gives them."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from calib.graph.editing import Editor, name_of

_EXPORTERS_NAMES = "calib.renamed"  # A key in the metadata: for each new name, the exporter's.


def named_tensors(result: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor, with the keys and fields that lead to it. Positions alone make no name."""
    import torch
    from torch.utils._pytree import GetAttrKey, MappingKey, tree_flatten_with_path

    try:
        leaves, _ = tree_flatten_with_path(result, is_leaf=is_cache)
    except ValueError:  # A class of the user's, which torch can flatten but has no keys for.
        from torch.utils._pytree import tree_leaves

        leaves = [((), leaf) for leaf in tree_leaves(result, is_leaf=is_cache)]
    for path, leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            is_named = any(isinstance(key, GetAttrKey | MappingKey) for key in path)
            parts = (str(next(iter(vars(key).values()))) for key in path)
            yield ".".join(parts) if is_named else "", leaf


def is_cache(value: object) -> bool:
    """Whether it is transformers' KV cache, which torch sees into only once that has exported."""
    library = sys.modules.get("transformers.cache_utils")
    return library is not None and isinstance(value, library.Cache)


def holds_cache(result: Any) -> bool:
    from torch.utils._pytree import tree_leaves

    return any(map(is_cache, tree_leaves(result, is_leaf=is_cache)))


def name_outputs(model: ir.Model, names: Sequence[str]) -> None:
    """The exporter calls an output after its last operator, as in `div_1`."""
    graph, earlier = model.graph, {}
    if len(names) != len(graph.outputs):
        return
    values = ir.convenience.create_value_mapping(graph)
    for output, name in zip(list(graph.outputs), names, strict=True):
        if not name or name == output.name or output.name in earlier or not output.producer():
            continue
        if (namesake := values.get(name)) is not None and namesake.name == name:
            if namesake.is_graph_input() or namesake.is_initializer() or name in earlier:
                name = Editor(graph).name(f"{name}_output")
            else:
                namesake.name = Editor(graph).name(name)
                earlier[name_of(namesake)] = name
        earlier[name] = earlier.pop(name_of(output), output.name)
        output.name = name
    if earlier:
        model.metadata_props[_EXPORTERS_NAMES] = json.dumps(earlier)


def with_exporters_names(model: ir.Model) -> ir.Model:
    """The model as it was before `name_outputs`; a copy, unless that changed nothing."""
    earlier: Mapping[str, str] = json.loads(model.metadata_props.get(_EXPORTERS_NAMES, "{}"))
    if not earlier:
        return model
    copy = model.clone()
    del copy.metadata_props[_EXPORTERS_NAMES]
    for value in (each for node in copy.graph.all_nodes() for each in node.outputs):
        value.name = earlier.get(value.name or "", value.name)
    return copy
