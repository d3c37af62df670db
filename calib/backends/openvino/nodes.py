"""Walking and changing OpenVINO's own graph."""

from collections.abc import Callable, Collection, Iterator
from importlib import import_module
from typing import Any


def insert_after(node: Any, make: Callable[[Any], Any]) -> None:
    old = node.output(0)
    readers, names = old.get_target_inputs(), old.get_names()
    new = make(old).output(0)
    old.set_names(set())
    new.set_names(names)
    for reader in readers:
        reader.replace_source_output(new)


def readers_in_line(node: Any) -> Iterator[Any]:
    """The chain of sole consumers after a node, all of which could be fused with it."""
    while len(readers := readers_of(node)) == 1:
        yield (node := readers[0])


def readers_of(node: Any) -> list[Any]:
    """The nodes that read a node's values, and not just its shape."""
    readers = (each.get_node() for each in node.output(0).get_target_inputs())
    return [reader for reader in readers if not is_one_of(reader, "ShapeOf")]


def sources_in_line(node: Any, through: Collection[str]) -> Iterator[Any]:
    """The nodes before this one, for as long as they are of these types and have one source."""
    node = node.input_value(0).get_node()
    yield node
    while is_one_of(node, *through) and len(sources := variable_inputs(node)) == 1:
        yield (node := sources[0])


def variable_inputs(node: Any) -> list[Any]:
    sources = (value.get_node() for value in node.input_values())
    return [source for source in sources if not is_constant(source)]


def is_constant(node: Any, steps: int = 10) -> bool:
    """Whether a few steps make it from constants and shapes, as the importer does with a bias."""
    if is_one_of(node, "Constant", "ShapeOf"):
        return True
    sources = [value.get_node() for value in node.input_values()]
    return bool(steps and sources) and all(is_constant(each, steps - 1) for each in sources)


def is_one_of(node: Any, *types: str) -> bool:
    return node.get_type_name() in types


def operators() -> Any:
    return import_module("openvino.opset13")
