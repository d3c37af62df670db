"""The tensors that a torch module returns, and the names that it gives them."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from calib.graph.editing import Editor


def named_tensors(result: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor in a result, named by its keys and fields, or "" if it has only a position."""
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
            parts = (str(getattr(key, "key", key)).strip(".[]") for key in path)
            yield ".".join(parts) if is_named else "", leaf


def is_cache(value: object) -> bool:
    """Whether the value is a transformers KV cache, which torch cannot always flatten."""
    library = sys.modules.get("transformers.cache_utils")
    return library is not None and isinstance(value, library.Cache)


def holds_cache(result: Any) -> bool:
    from torch.utils._pytree import tree_leaves

    return any(map(is_cache, tree_leaves(result, is_leaf=is_cache)))


def name_outputs(model: ir.Model, names: Sequence[str]) -> None:
    """Give outputs the module's own names, instead of the exporter's such as `div_1`."""
    graph = model.graph
    if len(names) != len(graph.outputs):
        return
    named: set[ir.Value] = set()
    for output, name in zip(list(graph.outputs), names, strict=True):
        if not name or output in named or output.producer() is None:
            continue
        namesake = ir.convenience.create_value_mapping(graph).get(name, output)
        if namesake in named or namesake.producer() is None:  # An input keeps its name.
            name = Editor(graph).name(f"{name}_output")
        elif namesake is not output:
            namesake.name = Editor(graph).name(name)
        output.name = name
        named.add(output)
