"""Operations that exporters spell out in several nodes, each in all its spellings.

A pattern is read backwards from its result, through a `GraphView`. So the same patterns serve ONNX
graphs and Relax functions. Operators go by their names in ONNX.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

import onnx_ir as ir

from calib.graph.editing import constant, made_by, sole_reader

Value = TypeVar("Value")

MASKING = ("Add", "Where")
_MOST_MASKS = 4  # Without a limit, the search would follow a residual stream to its start.


class GraphView(Protocol[Value]):
    """What a pattern may ask about a value."""

    def operands(self, value: Value, operator: str) -> Sequence[Value]:
        """The inputs of the node that makes it; none if that is another operator."""

    def is_constant(self, value: Value) -> bool:
        """Whether it is known before the model runs."""

    def number(self, value: Value) -> float | None:
        """Its value, if it is one constant number."""

    def has_one_reader(self, value: Value) -> bool:
        """Whether it is read just once, and is no output."""


class OnnxView:
    """The `GraphView` of any ONNX graph."""

    def operands(self, value: ir.Value, operator: str) -> Sequence[ir.Value]:
        node = made_by(value, operator)
        if node is None or node.attributes.get_string("approximate", "none") != "none":
            return ()
        return [each for each in node.inputs if each is not None]

    def is_constant(self, value: ir.Value) -> bool:
        return value.const_value is not None

    def number(self, value: ir.Value) -> float | None:
        array = constant(value)
        return None if array is None or array.size != 1 or array.ndim > 1 else float(array.item())

    def has_one_reader(self, value: ir.Value) -> bool:
        return sole_reader(value) is not None


@dataclass(frozen=True)
class Scores(Generic[Value]):
    """Queries times keys, then a factor and masks if there are any."""

    product: Value
    scaled: Value  # The product itself, if it has no factor.
    factor: float = 1.0
    masked: tuple[Value, ...] = ()  # The result of each Add or Where, in order.


@dataclass(frozen=True)
class Attention(Generic[Value]):
    """`softmax(scores) @ values`."""

    scores: Scores[Value]
    softmax: Value
    is_rounded: bool  # Whether the softmax's result goes through a Q/DQ pair.
    result: Value


def find_attention(graph: GraphView[Value], result: Value) -> Attention[Value] | None:
    """The attention that ends in this value, if one does."""
    if not _multiplies_activations(graph, result):
        return None
    weights = graph.operands(result, "MatMul")[0]
    restored = graph.operands(weights, "DequantizeLinear")
    rounded = restored and graph.operands(restored[0], "QuantizeLinear")
    softmax = _unguarded(graph, rounded[0] if rounded else weights)
    logits = graph.operands(softmax, "Softmax")
    scores = find_scores(graph, logits[0]) if logits else None
    return None if scores is None else Attention(scores, softmax, bool(rounded), result)


def as_attention(node: ir.Node) -> Attention[ir.Value] | None:
    """The attention that ends at this node, if nothing else reads its scores."""
    graph = OnnxView()
    attention = find_attention(graph, node.outputs[0]) if node.outputs else None
    if attention is None or attention.is_rounded or not attention.scores.factor > 0:
        return None
    steps = (attention.scores.product, attention.scores.scaled, *attention.scores.masked)
    return attention if all(map(graph.has_one_reader, steps)) else None


def find_scores(
    graph: GraphView[Value], logits: Value, most_masks: int = _MOST_MASKS
) -> Scores[Value] | None:
    """How the input of a softmax comes from a product of two activations, if it does."""
    factor, tensors = _factors(graph, logits)
    product = tensors[0] if len(tensors) == 1 and factor else logits
    if _multiplies_activations(graph, product):
        return Scores(product, logits, factor if product is not logits else 1.0)
    unmasked = (*graph.operands(logits, "Add"), *graph.operands(logits, "Where")[1:])
    for value in unmasked if most_masks else ():
        if scores := find_scores(graph, value, most_masks - 1):
            return replace(scores, masked=(*scores.masked, logits))
    return None


def find_gelu(graph: GraphView[Value], result: Value) -> tuple[Value, int] | None:
    """If the value is an exact GELU: its input, and how many times the GELU reads that input."""
    if operands := graph.operands(result, "Gelu"):
        return operands[0], 1
    # x * (1 + erf(x / sqrt 2)) / 2, with the factors in any order.
    number, tensors = _product(graph, result)
    if len(tensors) != 2 or not math.isclose(number, 0.5):
        return None
    for x, rest in (tensors, tensors[::-1]):
        terms = [term for term in _inner(graph, rest, "Add") if graph.number(term) != 1]
        erf = _inner(graph, terms[0], "Erf") if len(terms) == 1 else ()
        if erf and graph.has_one_reader(erf[0]):
            number, sources = _product(graph, erf[0])
            if sources == [x] and math.isclose(number, 0.5**0.5, rel_tol=1e-6):
                return x, 2
    return None


def _multiplies_activations(graph: GraphView[Value], value: Value) -> bool:
    operands = graph.operands(value, "MatMul")
    return bool(operands) and not any(map(graph.is_constant, operands))


def _unguarded(graph: GraphView[Value], weights: Value) -> Value:
    """Exporters choose zeros for a wholly masked row, whose softmax is NaN."""
    if operands := graph.operands(weights, "Where"):
        test, filler, source = operands
        is_guard = list(graph.operands(test, "IsNaN")) == [source] or any(
            _tests_for_masked_rows(graph, test, x) for x in graph.operands(source, "Softmax")
        )
        if is_guard and graph.number(filler) == 0:
            return source
    return weights


def _tests_for_masked_rows(graph: GraphView[Value], test: Value, logits: Value) -> bool:
    """Whether it is PyTorch's `not any(logits != -inf)`."""
    operands: Sequence[Value] = [test]
    for operator in ("Not", "Cast", "ReduceMax", "Cast", "Not", "Equal"):
        operands = operands and graph.operands(operands[0], operator)
    return bool(operands) and operands[0] == logits and graph.number(operands[1]) == -math.inf


def _factors(graph: GraphView[Value], value: Value) -> tuple[float, list[Value]]:
    """One Mul, or one Div by a number, as a number and the tensors that it multiplies."""
    operands = graph.operands(value, "Div")
    if operands and (divisor := graph.number(operands[1])):
        return 1 / divisor, [operands[0]]
    pairs = [(each, graph.number(each)) for each in graph.operands(value, "Mul")]
    numbers = [number for _, number in pairs if number is not None]
    return math.prod(numbers), [each for each, number in pairs if number is None]


def _product(graph: GraphView[Value], value: Value) -> tuple[float, list[Value]]:
    """The same for a tree of multiplications."""
    number, operands = _factors(graph, value)
    tensors: list[Value] = []
    for operand in operands:
        more, inner = _product(graph, operand) if graph.has_one_reader(operand) else (1.0, [])
        number *= more if inner else 1
        tensors += inner or [operand]
    return number, tensors


def _inner(graph: GraphView[Value], value: Value, operator: str) -> Sequence[Value]:
    """The operands behind a value that nothing outside the pattern reads."""
    return graph.operands(value, operator) if graph.has_one_reader(value) else ()
