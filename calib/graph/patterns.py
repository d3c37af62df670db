"""Recognising operations that exporters decompose into several nodes, in all their forms.

A pattern is read backwards from its result, through a `GraphView`. So the same patterns serve ONNX
graphs and Relax functions. Operators go by their names in ONNX.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

import numpy as np
import onnx_ir as ir

from calib.graph.editing import constant, made_by, sole_reader

Value = TypeVar("Value")

MASKING = ("Add", "Where")
_MOST_MASKS = 4  # Without a limit, the search would follow a residual stream to its start.
# The attribute values that an operator must have to match a pattern.
_USUAL_SETTINGS: dict[str, dict[str, tuple[object, object]]] = {  # (required, default)
    "Gelu": {"approximate": ("none", "none")},
    "HardSigmoid": {"alpha": (np.float32(1 / 6), 0.2), "beta": (0.5, 0.5)},
    "Swish": {"alpha": (1, 1)},
}


class GraphView(Protocol[Value]):
    """What a pattern may ask about a value."""

    def operands(self, value: Value, operator: str) -> Sequence[Value]:
        """The inputs of the value's producer if that is this operator, and otherwise empty."""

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
        if node is None:
            return ()
        for name, (wanted, default) in _USUAL_SETTINGS.get(operator, {}).items():
            setting = node.attributes[name].value if name in node.attributes else default
            if (np.float32(setting) if isinstance(setting, float) else setting) != wanted:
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
    factor, tensors = factors_of(graph, logits)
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


def find_tanh_gelu(graph: GraphView[Value], result: Value) -> tuple[Value, int] | None:
    """Like `find_gelu`, for `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`."""
    number, tensors = _product(graph, result)
    if len(tensors) != 2 or not math.isclose(number, 0.5):
        return None
    for x, rest in (tensors, tensors[::-1]):
        terms = [term for term in _inner(graph, rest, "Add") if graph.number(term) != 1]
        tanh = _inner(graph, terms[0], "Tanh") if len(terms) == 1 else ()
        slope, sums = (
            factors_of(graph, tanh[0]) if tanh and graph.has_one_reader(tanh[0]) else (0, [])
        )
        cubes = (
            [each for each in _inner(graph, sums[0], "Add") if each != x] if len(sums) == 1 else []
        )
        bend, powers = _product(graph, cubes[0]) if len(cubes) == 1 else (0, [])
        is_usual = np.allclose([slope, bend], [math.sqrt(2 / math.pi), 0.044715], rtol=1e-6)
        if is_usual and powers == [x] * 3 and graph.has_one_reader(cubes[0]):
            return x, 5
    return None


def find_silu(graph: GraphView[Value], result: Value) -> tuple[Value, int] | None:
    """Like `find_gelu`, for `x * sigmoid(x)`."""
    if operands := graph.operands(result, "Swish"):
        return operands[0], 1
    operands = graph.operands(result, "Mul")
    for x, gate in (operands, operands[::-1]) if operands else ():
        if list(_inner(graph, gate, "Sigmoid")) == [x]:
            return x, 2
    return None


def find_hard_swish(graph: GraphView[Value], result: Value) -> tuple[Value, int] | None:
    """Like `find_gelu`, for `x * clip(x + 3, 0, 6) / 6`."""
    if operands := graph.operands(result, "HardSwish"):
        return operands[0], 1
    number, tensors = _product(graph, result)
    for x, gate in (tensors, tensors[::-1]) if len(tensors) == 2 else ():
        if graph.has_one_reader(gate) and _ramp_input(graph, gate, number) == x:
            return x, 2
    return None


def find_hard_sigmoid(graph: GraphView[Value], result: Value) -> tuple[Value, int] | None:
    """Like `find_gelu`, for `clip(x + 3, 0, 6) / 6`."""
    number, tensors = factors_of(graph, result)
    is_scaled = len(tensors) == 1 and graph.has_one_reader(tensors[0])
    x = _ramp_input(graph, tensors[0], number) if is_scaled else _ramp_input(graph, result, 1)
    return None if x is None else (x, 1)


def _ramp_input(graph: GraphView[Value], value: Value, factor: float) -> Value | None:
    """The `x` for which `factor * value` is the hard sigmoid of `x`, if there is one."""
    if operands := graph.operands(value, "HardSigmoid"):
        return operands[0] if math.isclose(factor, 1, rel_tol=1e-6) else None
    operands = graph.operands(value, "Clip")
    if len(operands) != 3 or graph.number(operands[1]) != 0:
        return None
    x, slope, offset, top = operands[0], factor, 0.0, factor * (graph.number(operands[2]) or 0)
    while graph.has_one_reader(x):
        number, tensors = factors_of(graph, x)
        terms = graph.operands(x, "Add")
        varying = tensors or [term for term in terms if graph.number(term) is None]
        if len(varying) != 1:
            break
        offset += slope * sum(graph.number(term) or 0 for term in terms)
        x, slope = varying[0], slope * number
        if np.allclose([slope, offset, top], [1 / 6, 0.5, 1], rtol=1e-6):
            return x
    return None


def _multiplies_activations(graph: GraphView[Value], value: Value) -> bool:
    operands = graph.operands(value, "MatMul")
    return bool(operands) and not any(map(graph.is_constant, operands))


def _unguarded(graph: GraphView[Value], weights: Value) -> Value:
    """The softmax behind the Where that exporters add to zero fully masked (NaN) rows."""
    if operands := graph.operands(weights, "Where"):
        test, filler, source = operands
        is_guard = list(graph.operands(test, "IsNaN")) == [source] or any(
            _tests_for_masked_rows(graph, test, x) for x in graph.operands(source, "Softmax")
        )
        if is_guard and graph.number(filler) == 0:
            return source
        test, source, filler = operands
        logits = graph.operands(source, "Softmax")
        masks = logits and graph.operands(logits[0], "Add")
        if graph.number(filler) == 0 and any(_tests_for_keys(graph, test, x) for x in masks):
            return source
    return weights


def _tests_for_keys(graph: GraphView[Value], test: Value, mask: Value) -> bool:
    """Whether `test` is `max(mask) > -inf`, ignoring positive factors."""

    def unscaled(value: Value) -> Value:
        number, tensors = factors_of(graph, value)
        return tensors[0] if len(tensors) == 1 and number > 0 and value != mask else value

    sides = graph.operands(test, "Greater")
    if not sides or graph.number(sides[1]) != -math.inf:
        return False
    reduced = graph.operands(unscaled(sides[0]), "ReduceMax")
    return bool(reduced) and unscaled(reduced[0]) == mask


def _tests_for_masked_rows(graph: GraphView[Value], test: Value, logits: Value) -> bool:
    """Whether it is PyTorch's `not any(logits != -inf)`."""
    operands: Sequence[Value] = [test]
    for operator in ("Not", "Cast", "ReduceMax", "Cast", "Not", "Equal"):
        operands = operands and graph.operands(operands[0], operator)
    return bool(operands) and operands[0] == logits and graph.number(operands[1]) == -math.inf


def factors_of(graph: GraphView[Value], value: Value) -> tuple[float, list[Value]]:
    """Split one Mul, or one Div by a number, into a constant factor and its tensor operands."""
    operands = graph.operands(value, "Div")
    if operands and (divisor := graph.number(operands[1])):
        return 1 / divisor, [operands[0]]
    pairs = [(each, graph.number(each)) for each in graph.operands(value, "Mul")]
    numbers = [number for _, number in pairs if number is not None]
    return math.prod(numbers), [each for each, number in pairs if number is None]


def _product(graph: GraphView[Value], value: Value) -> tuple[float, list[Value]]:
    """Like `factors_of`, for a whole tree of multiplications."""
    number, operands = factors_of(graph, value)
    tensors: list[Value] = []
    for operand in operands:
        more, inner = _product(graph, operand) if graph.has_one_reader(operand) else (1.0, [])
        number *= more if inner else 1
        tensors += inner or [operand]
    return number, tensors


def _inner(graph: GraphView[Value], value: Value, operator: str) -> Sequence[Value]:
    """The operands behind a value that nothing outside the pattern reads."""
    return graph.operands(value, operator) if graph.has_one_reader(value) else ()
