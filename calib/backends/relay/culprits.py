"""Naming the ONNX node behind a failure. Relay's own messages speak of its operators, if of any."""

from collections.abc import Callable, Container, Iterator
from pathlib import Path

import onnx_ir as ir

from calib.backends.relay.library import RelayError
from calib.backends.rewrites.values import array_of
from calib.errors import BackendError
from calib.graph.editing import name_of
from calib.graph.storage import read_onnx


def source_of(name: str, sources: Container[str | None]) -> str | None:
    """The node among `sources` that a node of the rewritten graph came from."""
    while name and name not in sources:
        name = name.rpartition("/")[0]
    return name or None


def raise_for_culprit(
    path: Path, prepared: ir.Model, attempt: Callable[[ir.Model], object]
) -> None:
    """Try each node as a model of its own, and raise a `BackendError` for the first that fails."""
    for node in _distinct_nodes(prepared):
        try:
            attempt(_alone(node, prepared))
        except RelayError as error:
            sources = {each.name: each for each in read_onnx(path).graph}
            culprit = sources.get(source_of(name_of(node), sources), node)
            raise BackendError(
                f"Relay cannot build the {culprit.op_type} node {culprit.name!r}: {error.cause}"
            ) from error


def _distinct_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """One node of each kind, among those whose inputs have fixed shapes."""
    seen = set()
    for node in model.graph:
        inputs = list(filter(None, node.inputs))
        if all(each.dtype and each.shape is not None and each.shape.is_static() for each in inputs):
            types = [(each.dtype, each.shape, each.const_value is None) for each in inputs]
            kind = repr((node.op_type, node.attributes, types))
            if kind not in seen:
                seen.add(kind)
                yield node


def _alone(node: ir.Node, model: ir.Model) -> ir.Model:
    def copy(value: ir.Value) -> ir.Value:
        array = array_of(value)
        tensor = None if array is None else ir.tensor(array)
        return ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=tensor)

    copies = {value: copy(value) for value in filter(None, node.inputs)}
    outputs = [ir.Value(name=each.name, type=each.type) for each in node.outputs]
    inputs = [None if value is None else copies[value] for value in node.inputs]
    graph = ir.Graph(
        [each for each in copies.values() if each.const_value is None],
        [each for each in outputs if each.name],
        nodes=[ir.node(node.op_type, inputs, node.attributes, outputs=outputs, name=node.name)],
        initializers=[each for each in copies.values() if each.const_value is not None],
        opset_imports=model.opset_imports,
        name="alone",
    )
    return ir.Model(graph, ir_version=model.ir_version)
