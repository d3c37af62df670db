"""How much of a model's work with weights runs in INT8.

Work is counted in multiply-adds. Operators that calib cannot quantize count too, and where the work
of one cannot be told, the share is unknown: a share that left it out would be too high.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir

from calib.graph.editing import bodies, name_of, operator
from calib.graph.rules import Layer
from calib.stats import TensorStatistics

SizeOf = Callable[[ir.Value | None], float]

# What these make of weights is still weights, as when a mixture of experts picks one's matrix.
_KEEP_WEIGHTS = frozenset(
    {"Cast", "CastLike", "Expand", "Flatten", "Gather", "GatherND", "Identity", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_NEWEST_KNOWN_OPSET = 24  # The operators that multiply by weights are listed up to this one.
_FEWEST_WEIGHTS = 64  # A shorter list of numbers is taken for an operator's settings.


class _UnknownWorkError(Exception):
    """A node works with weights, and how much cannot be told."""


def integer_share(
    graph: ir.Graph, layers: Iterable[Layer], statistics: Mapping[str, TensorStatistics]
) -> float | None:
    """The share of the graph's multiply-adds with weights that these layers do, if it is known."""

    def size_of(value: ir.Value | None) -> float:
        if value is None or value.name not in statistics:
            raise _UnknownWorkError
        return statistics[name_of(value)].size

    try:
        work = {node: _work(node, size_of) for node in graph}
    except _UnknownWorkError:
        return None
    total = math.fsum(work.values())
    return math.fsum(work[layer.node] for layer in layers) / total if total else None


def _work(node: ir.Node, size_of: SizeOf) -> float:
    # Nothing tells how often a branch or a loop's body ran.
    if any(_uses_weights(inner) for body in bodies(node) for inner in body.all_nodes()):
        raise _UnknownWorkError
    if not _uses_weights(node):
        return 0.0
    if operator(node) not in _FORMULAS:
        raise _UnknownWorkError
    return _FORMULAS[operator(node)](node, size_of)


def _uses_weights(node: ir.Node) -> bool:
    name = operator(node)
    if name in ("Einsum", "Gemm", "MatMul"):
        return any(map(_is_weights, node.inputs if name == "Einsum" else node.inputs[:2]))
    if name == "Mul":  # With a sum after it, it spells out a matrix product.
        summed = any(x.op_type in ("ReduceMean", "ReduceSum") for x in node.outputs[0].consumers())
        return summed and any(_is_weights(x) and _is_matrix(x) for x in node.inputs)
    if name in _FORMULAS:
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
    """Among its inputs or, as the operators of `ai.onnx.ml` have them, its attributes."""
    counts = [math.prod(size or 1 for size in _dims(x)) for x in node.inputs if _is_weights(x)]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.FLOATS:
            counts.append(len(attribute.value))
        elif attribute.type == ir.AttributeType.TENSOR:
            counts.append(attribute.value.size)
    return max(counts, default=0) >= _FEWEST_WEIGHTS


def _is_weights(value: ir.Value | None) -> bool:
    while value is not None and value.const_value is None:
        node = value.producer()
        value = node.inputs[0] if node and operator(node) in _KEEP_WEIGHTS else None
    return value is not None


def _dims(value: ir.Value | None) -> list[int | None]:
    """Empty if even the rank is unknown."""
    shape = value and (value.shape if value.const_value is None else value.const_value.shape)
    return [size if isinstance(size, int) else None for size in shape or ()]


def _is_matrix(value: ir.Value | None) -> bool:
    return sum(size != 1 for size in _dims(value)) > 1


def _product(sizes: Sequence[int | None]) -> int:
    if not sizes or None in sizes:
        raise _UnknownWorkError
    return math.prod(size or 0 for size in sizes)


def _convolution(node: ir.Node, size_of: SizeOf) -> float:
    """Each value on the side of the weights' axis 0 meets one slice of them."""
    side = node.inputs[0] if node.op_type == "ConvTranspose" else node.outputs[0]
    return size_of(side) * _product(_dims(node.inputs[1])[1:])


def _matrix_product(node: ir.Node, size_of: SizeOf) -> float:
    """Each result sums over the axis that the two sides share."""
    left, right = map(_dims, node.inputs[:2])
    shared = [
        *(left[:1] if node.attributes.get_int("transA", 0) else left[-1:]),
        *(right[-1:] if node.attributes.get_int("transB", 0) else right[-2:][:1]),
    ]
    return size_of(node.outputs[0]) * _product([size for size in shared if size is not None][:1])


def _recurrence(node: ir.Node, size_of: SizeOf) -> float:
    """Each step of each sequence meets all the input weights and all the recurrent ones."""
    weights, recurrent = map(_dims, node.inputs[1:3])
    steps = size_of(node.inputs[0]) / _product(weights[-1:])
    return steps * (_product(weights) + _product(recurrent))


def _einsum(node: ir.Node, size_of: SizeOf) -> float:
    """Each value of the data meets the weights along the axes that only they have."""
    terms = node.attributes.get_string("equation", "").replace(" ", "").split("->")[0].split(",")
    if len(terms) == 1:
        return 0.0
    side = 1 if _is_weights(node.inputs[1]) else 0
    sizes = _dims(node.inputs[side])
    if len(terms) > 2 or len(terms[side]) != len(sizes) or "." in terms[side]:
        raise _UnknownWorkError
    own = [x for axis, x in zip(terms[side], sizes, strict=True) if axis not in terms[1 - side]]
    return size_of(node.inputs[1 - side]) * _product([1, *own])


_FORMULAS: dict[str, Callable[[ir.Node, SizeOf], float]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv"), _convolution),
    **dict.fromkeys(("Gemm", "MatMul"), _matrix_product),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    "Einsum": _einsum,
    "Mul": lambda node, size_of: size_of(node.outputs[0]),
}
