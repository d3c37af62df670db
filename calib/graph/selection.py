"""Finding the nodes and tensors that a user means."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import onnx_ir as ir

from calib.errors import OptionError, nearest
from calib.graph.editing import name_of


def select_nodes(graph: ir.Graph, patterns: str | Iterable[str]) -> tuple[str, ...]:
    """The nodes that have one of these names or operator types, or match one as a glob."""
    selected: dict[str, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        # An exact name wins, since names such as `block[0]` look like globs.
        nodes = [node for node in graph if pattern in (node.name, node.op_type)]
        nodes = nodes or [node for node in graph if fnmatchcase(name_of(node), pattern)]
        if not nodes:
            known = {text for node in graph for text in (name_of(node), node.op_type)}
            raise _no_match(pattern, "node", known)
        selected.update(dict.fromkeys(map(name_of, nodes)))
    return tuple(selected)


def select_tensors(graph: ir.Graph, pattern: str) -> list[ir.Value]:
    """The float activation of this name, or those that match it as a glob."""
    floats = {
        value.name: value
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs))
        if value.name and (value.dtype is None or value.dtype.is_floating_point())
    }
    names = [pattern] if pattern in floats else [n for n in floats if fnmatchcase(n, pattern)]
    if not names:
        raise _no_match(pattern, "float tensor", floats)
    return [floats[name] for name in names]


def _no_match(pattern: str, kind: str, known: Iterable[str]) -> OptionError:
    return OptionError(
        f"{pattern!r} matches no {kind}; the nearest names are {nearest(pattern, known)}"
    )
