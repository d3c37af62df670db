"""Refusing a model whose nesting would exhaust the stack or, once inlined, the memory."""

from collections.abc import Iterable

import onnx

from calib.errors import ModelError

MAX_DEPTH = 24  # Protocol buffers themselves end a little above 30.
MAX_NODES = 1_000_000


def check_nesting(proto: onnx.ModelProto, name: str) -> None:
    """Measure the model as it would be with its functions inlined, without inlining them."""
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], level: int) -> tuple[int, int]:
        """How many nodes these come to, and how many levels lie below them."""
        if level > MAX_DEPTH:
            raise too_deep(name)
        count = depth = 0
        for node in nodes:
            inner = [measure(body.node, level + 1) for body in _bodies(node)]
            key = (node.domain, node.op_type, node.overload)
            if key in functions:
                if key not in measured:
                    measured[key] = measure(functions[key].node, level + 1)
                inner.append(measured[key])
            count += 1 + sum(size for size, _ in inner)
            depth = max([depth, *(below + 1 for _, below in inner)])
        return count, depth

    count, depth = measure(proto.graph.node, 0)
    if depth > MAX_DEPTH:
        raise too_deep(name)
    if count > MAX_NODES:
        raise ModelError(
            f"{name} has {count:,} nodes once its functions are inlined; the limit is {MAX_NODES:,}"
        )


def too_deep(name: str) -> ModelError:
    return ModelError(
        f"{name} nests subgraphs or functions more than {MAX_DEPTH} deep, "
        "or has a function that calls itself"
    )


def _bodies(node: onnx.NodeProto) -> Iterable[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs
