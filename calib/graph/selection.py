"""Finding the nodes and tensors that a user means."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import onnx_ir as ir

from calib.errors import OptionError, nearest
from calib.graph.editing import name_of


def select_nodes(graph: ir.Graph, patterns: str | Iterable[str]) -> tuple[str, ...]:
    """The nodes that have one of these names or operator types, or match one as a glob."""
    operators = {name_of(node): node.op_type for node in graph}
    wanted = [patterns] if isinstance(patterns, str) else patterns
    return tuple(dict.fromkeys(name for x in wanted for name in select(x, operators, "node")))


def select(pattern: str, operators: Mapping[str, str], kind: str) -> list[str]:
    """The names that one pattern matches, given each node's operator type."""
    # An exact name wins, since names such as `block[0]` look like globs.
    names = [name for name, operator in operators.items() if pattern in (name, operator)]
    names = names or [name for name in operators if fnmatchcase(name, str(pattern))]
    if not names:
        raise _no_match(str(pattern), kind, {*operators, *operators.values()})
    return names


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
