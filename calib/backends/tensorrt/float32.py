"""The nodes that stay float32 when the rest of a graph may be FP16.

FP16 ends at 65504, loses digits below 6e-5, and holds whole numbers only up to 2048.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.values import array_of
from calib.backends.tensorrt.magnitudes import Magnitudes
from calib.calibration import Calibration
from calib.graph.editing import QDQ, input_at, made_by, name_of, operator
from calib.graph.operators import Trait, has
from calib.graph.rules import as_layer

_HEADROOM = 4  # Later data may exceed the calibration's by this factor.
_LARGEST = float(np.finfo(np.float16).max) / _HEADROOM
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_MOST_TERMS = 2048  # A longer FP16 sum stops growing, as each term is under half of its last digit.
_MOST_CANCELLED = 32  # A difference this much smaller than its operands keeps 6 of their 11 bits.
_LARGEST_ANGLE = 8

_MOVES = {"Cast", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements"}
_MOVES |= {"GatherND", "Identity", "Pad", "Reshape", "ScatterElements", "ScatterND", "Slice"}
_MOVES |= {"SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"}
_SUMS = {"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"}
# All that may be FP16. Other operators, such as ReduceL2 or a Loop, have inner values that no
# statistics describe. LayerNormalization computes in float32 whatever it is given.
_HALF_OPERATORS = (
    _MOVES
    | _SUMS
    | {"Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul"}
    | {"BatchNormalization", "DequantizeLinear", "LayerNormalization", "QuantizeLinear", "Softmax"}
    | {"Abs", "Add", "Cos", "Div", "Erf", "Exp", "Log", "Max", "Min", "Mul", "Neg", "Pow"}
    | {"Reciprocal", "Sign", "Sin", "Sqrt", "Sub", "Sum"}
    | {"Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Selu"}
    | {"Sigmoid", "Tanh"}
    | {"ArgMax", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "Resize", "TopK"}
    | {"Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"}
)
# By operator, the input whose tiny values cause large errors.
_MAGNIFIED = {"BatchNormalization": 4, "Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Sqrt": 0}
# The inputs that are positions, or that become whole numbers.
_POSITIONS = {"GridSample": (1,), "Range": (0, 1, 2), "Resize": (1, 2), "RoiAlign": (1,)}
_POSITIONS |= {"Ceil": (0,), "Floor": (0,), "Mod": (0, 1), "Round": (0,)}


def float32_nodes(graph: ir.Graph, calibration: Calibration) -> set[str]:
    """The names of the nodes that FP16 would spoil. Every tensor's type must be inferred."""
    seen = Magnitudes(calibration)
    nodes = [node for node in graph if _floats(node) and not has(node, Trait.READS_SHAPE)]
    unfit = _out_of_range(nodes, seen)
    kept = {
        node
        for node in nodes
        if not _has_half_form(node) or _sums_badly(node, seen) or unfit.intersection(_floats(node))
    }
    for node in nodes:
        if operands := _magnified(node, seen):
            # Back through the squares and means behind a variance, to the signed values.
            kept |= {node, *_sources(operands, seen.is_never_negative)}
        if operands := _positions(node, seen):
            kept |= set(_sources(operands, lambda value: True))
            kept |= set() if operator(node) == "Resize" else {node}
        if _cancels(node, seen):
            kept |= {node, *_sources(node.inputs, lambda value: False)}
    return set(map(name_of, _with_their_rounding(kept)))


def is_float32(value: ir.Value | None) -> bool:
    return value is not None and value.type == ir.TensorType(ir.DataType.FLOAT)


def _floats(node: ir.Node) -> list[ir.Value]:
    """The node's tensors that are float, or may be."""
    values = (value for value in (*node.inputs, *node.outputs) if value is not None and value.name)
    return [value for value in values if value.dtype in (None, ir.DataType.FLOAT)]


def _has_half_form(node: ir.Node) -> bool:
    return (
        operator(node) in _HALF_OPERATORS
        and all(map(is_float32, _floats(node)))
        and node.attributes.get_int("stash_type", 1) == ir.DataType.FLOAT
        and not (operator(node).endswith("Normalization") and len(node.outputs) > 1)
    )


def _out_of_range(nodes: Iterable[ir.Node], seen: Magnitudes) -> set[ir.Value]:
    huge: set[ir.Value] = set()
    others = set()
    for node in nodes:
        for value in _floats(node):
            largest = seen.largest(value)
            if _LARGEST < largest < np.inf:
                huge.add(value)
            elif largest == np.inf or 0 < largest < _SMALLEST:
                others.add(value)
        # A mask's fill value reaches these results once a sequence is padded, even if no
        # calibration sample was.
        if operator(node) in {*_MOVES, "Add", "Mul", "Sub"} and huge.intersection(node.inputs):
            huge.update(node.outputs)
    return huge | others


def _sums_badly(node: ir.Node, seen: Magnitudes) -> bool:
    if operator(node) not in _SUMS:
        return False
    terms = seen.terms(node)
    return terms > _MOST_TERMS or terms * seen.largest(node.inputs[0]) > _LARGEST


def _magnified(node: ir.Node, seen: Magnitudes) -> list[ir.Value]:
    """The divisor, or the like, if it can come too near to zero."""
    op = operator(node)
    operand = input_at(node, _MAGNIFIED[op]) if op in _MAGNIFIED else None
    exponent = array_of(node.inputs[1]) if op == "Pow" else None
    if operand is None or (exponent is not None and (exponent >= 1).all()):
        return []
    return [operand] if _can_be_tiny(operand, seen) else []


def _can_be_tiny(value: ir.Value | None, seen: Magnitudes) -> bool:
    """Whether the value can be below FP16's normal range.

    A tiny epsilon counts, for zero inputs.
    """
    if value is None:
        return False
    if seen.smallest(value) < _SMALLEST:
        return True
    if guard := made_by(value, "Add", "Clip", "Max"):
        constants = (each for each in guard.inputs if each and array_of(each) is not None)
        return any(seen.smallest(each) < _SMALLEST for each in constants)
    passing = made_by(value, "Sqrt", *_MOVES - {"Cast", "Where"})
    return passing is not None and _can_be_tiny(passing.inputs[0], seen)


def _positions(node: ir.Node, seen: Magnitudes) -> list[ir.Value]:
    op = operator(node)
    indices = _POSITIONS.get(op, ())
    to_integers = op == "Cast" and ir.DataType(node.attributes["to"].value).is_integer()
    if to_integers or (op in ("Cos", "Sin") and seen.largest(node.inputs[0]) > _LARGEST_ANGLE):
        indices = (0,)
    return [value for index in indices if (value := input_at(node, index)) and is_float32(value)]


def _cancels(node: ir.Node, seen: Magnitudes) -> bool:
    if operator(node) not in ("Add", "Sub"):
        return False
    result = seen.largest(node.outputs[0])
    return 0 < result * _MOST_CANCELLED < min(map(seen.largest, node.inputs))


def _sources(
    values: Iterable[ir.Value | None], goes_on: Callable[[ir.Value], bool]
) -> Iterator[ir.Node]:
    """The nodes that compute these tensors, back to the nearest layers at most."""
    pending, met = list(values), set()
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is None or node in met:
            continue
        met.add(node)
        yield node
        if not as_layer(node) and not made_by(input_at(node, 1), "DequantizeLinear"):
            pending += [each for each in node.inputs if each and is_float32(each) and goes_on(each)]


def _with_their_rounding(nodes: set[ir.Node]) -> set[ir.Node]:
    """The nodes with their Q/DQ pairs and the pairs' consumers, which no Cast may separate."""
    pending, closed = list(nodes), set()
    while pending:
        if (node := pending.pop()) in closed:
            continue
        closed.add(node)
        if operator(node) in QDQ:
            pending += node.outputs[0].consumers()
        rounding = (made_by(each, "QuantizeLinear", "DequantizeLinear") for each in node.inputs)
        pending += filter(None, rounding)
    return closed
