"""How much work each node does with weights, in multiply-adds.

Operators that calib cannot quantize count too. If any node's work is unknown, none is reported,
since an INT8 share that left it out would be too high.
"""

import math
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from calib.graph.editing import bodies, name_of, operator
from calib.graph.operators import Trait, has, rule_of
from calib.graph.work import SizeOf, UnknownWorkError, dims, product

_NEWEST_KNOWN_OPSET = 24  # The operators that multiply by weights are listed up to this one.
_FEWEST_WEIGHTS = 64  # A shorter list of numbers is taken for an operator's settings.


def multiply_adds(graph: ir.Graph, sizes: Mapping[str, float]) -> dict[str, float] | None:
    """The work of each node, by its name, if it is known and there is any."""

    def size_of(value: ir.Value | None) -> float:
        if value is None or value.name not in sizes:
            raise UnknownWorkError
        return sizes[name_of(value)]

    try:
        work = {name_of(node): _work(node, size_of) for node in graph}
    except UnknownWorkError:
        return None
    return work if any(work.values()) else None


def _work(node: ir.Node, size_of: SizeOf) -> float:
    # Nothing tells how often a branch or a loop's body ran.
    if any(_uses_weights(inner) for body in bodies(node) for inner in body.all_nodes()):
        raise UnknownWorkError
    if not _uses_weights(node):
        return 0.0
    if operator(node) == "Einsum":
        return _einsum(node, size_of)
    if operator(node) == "Mul":
        return size_of(node.outputs[0])
    if formula := rule_of(node).multiply_adds:
        return formula(node, size_of)
    raise UnknownWorkError


def _uses_weights(node: ir.Node) -> bool:
    name = operator(node)
    if name in ("Einsum", "Gemm", "MatMul"):
        return any(map(_is_weights, node.inputs if name == "Einsum" else node.inputs[:2]))
    if name == "Mul":  # With a sum after it, it is a decomposed matrix product.
        summed = any(x.op_type in ("ReduceMean", "ReduceSum") for x in node.outputs[0].consumers())
        return summed and any(_is_weights(x) and _is_matrix(x) for x in node.inputs)
    if rule_of(node).multiply_adds:
        return _is_weights(node.inputs[1])
    if name == "Attention":
        return any(map(_is_weights, node.inputs[:3]))
    return not _is_known(node) and _has_many_constants(node)


def _is_known(node: ir.Node) -> bool:
    try:
        onnx.defs.get_schema(node.op_type, _NEWEST_KNOWN_OPSET)
    except onnx.defs.SchemaError:
        return False
    return not node.domain


def _has_many_constants(node: ir.Node) -> bool:
    """Whether the node seems to hold weights, in inputs or (as in `ai.onnx.ml`) attributes."""
    counts = [math.prod(size or 1 for size in dims(x)) for x in node.inputs if _is_weights(x)]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.FLOATS:
            counts.append(len(attribute.value))
        elif attribute.type == ir.AttributeType.TENSOR:
            counts.append(attribute.value.size)
    return max(counts, default=0) >= _FEWEST_WEIGHTS


def _is_weights(value: ir.Value | None) -> bool:
    """Whether the value is a constant or part of one, as when one expert's matrix is selected."""
    while value is not None and value.const_value is None:
        node = value.producer()
        value = node.inputs[0] if node and has(node, Trait.COPIES) else None
    return value is not None


def _is_matrix(value: ir.Value | None) -> bool:
    return sum(size != 1 for size in dims(value)) > 1


def _einsum(node: ir.Node, size_of: SizeOf) -> float:
    """An Einsum's multiply-adds: the data's size times the axes that only the weights have."""
    terms = node.attributes.get_string("equation", "").replace(" ", "").split("->")[0].split(",")
    if len(terms) == 1:
        return 0.0
    side = 1 if _is_weights(node.inputs[1]) else 0
    sizes = dims(node.inputs[side])
    if len(terms) > 2 or len(terms[side]) != len(sizes) or "." in terms[side]:
        raise UnknownWorkError
    own = [x for axis, x in zip(terms[side], sizes, strict=True) if axis not in terms[1 - side]]
    return size_of(node.inputs[1 - side]) * product([1, *own])
