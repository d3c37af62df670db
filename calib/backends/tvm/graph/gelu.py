"""Recognising GELU, as one operator or as exporters spell it out."""

import math

import onnx_ir as ir

from calib.graph.editing import constant, made_by, operator, sole_reader


def gelu_input(node: ir.Node) -> tuple[ir.Value, int] | None:
    """If the node ends an exact GELU: its input, and how many of that input's uses are its own."""
    if operator(node) == "Gelu" and node.attributes.get_string("approximate", "none") == "none":
        return (node.inputs[0], 1) if node.inputs[0] is not None else None
    # x * (1 + erf(x / sqrt 2)) / 2, with the factors in any order.
    number, factors = _product(node)
    if len(factors) != 2 or not math.isclose(number, 0.5):
        return None
    for x, rest in (factors, factors[::-1]):
        add = _inner(rest, "Add")
        terms = [value for value in add.inputs if _number(value) != 1] if add else []
        erf = _inner(terms[0], "Erf") if len(terms) == 1 else None
        scaling = erf and _inner(erf.inputs[0], "Mul", "Div")
        if scaling:
            number, source = _product(scaling)
            if source == [x] and math.isclose(number, 0.5**0.5, rel_tol=1e-6):
                return x, 2
    return None


def _product(node: ir.Node) -> tuple[float, list[ir.Value]]:
    """A tree of multiplications, as one number and the tensors that it multiplies."""
    if operator(node) == "Div" and (divisor := _number(node.inputs[1])):
        number, operands = 1 / divisor, node.inputs[:1]
    elif operator(node) == "Mul":
        number, operands = 1.0, node.inputs
    else:
        return math.nan, []
    factors: list[ir.Value] = []
    for value in filter(None, operands):
        if (known := _number(value)) is not None:
            number *= known
        elif inner := _inner(value, "Mul"):
            more, tensors = _product(inner)
            number, factors = number * more, factors + tensors
        else:
            factors.append(value)
    return number, factors


def _inner(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that makes a value which only one node reads."""
    return made_by(value, *operators) if value is not None and sole_reader(value) else None


def _number(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 and array.ndim < 2 else None
