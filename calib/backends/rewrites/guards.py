"""Checks that stop a running model where it would compute ordinary numbers from nonsense.

Each is a node that raises an error if its input holds NaN, and otherwise hands that input on. What
must wait for the check reads its result, so that no pass can drop it or move it later.
"""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.indexing import INDEXED, index_limits
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import array_of, length, operand
from calib.graph.editing import input_at, operator
from calib.graph.operators import Role, operators_in

DOMAIN, REFUSE_NAN = "calib", "RefuseNaN"

# Past these nodes, a model's own NaN test is about its results and not its inputs.
_LAYERS = {*operators_in(Role.LAYER), "QuantizeLinear"}
# Compilers propagate NaN correctly through these, so an input that meets only them needs no check.
_TRUE_TO_NAN = frozenset(
    """Abs Add And Cast CastLike Concat Div Equal Greater Identity IsInf Less Mod Mul Neg Not Or
    Reshape Slice Sub Transpose Where Xor""".split()  # noqa: SIM905
)
# By operator: each input that holds row indices, and the input that it indexes.
_ROWS_OF = {"RoiAlign": {2: 0}, "com.microsoft.EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}}


def guard_inputs(graph: ir.Graph) -> None:
    """Check float inputs for NaN, which quantizing or clamping would turn into a number."""
    places = {node: place for place, node in enumerate(graph)}
    for source in graph.inputs:
        if not (source.uses() and source.dtype and source.dtype.is_floating_point()):
            continue
        for value in _where_nan_is_a_fault(source):
            readers = list(value.uses())
            # Just before it is first read, so that it is fetched from memory only once.
            first = min((reader for reader, _ in readers), key=lambda node: places.get(node, -1))
            first = first if first in places else graph[0]
            guarded = _checked(first, value, f"the input {source.name!r} holds NaN")
            for reader, index in readers:
                reader.replace_input_with(index, guarded)
    graph.sort()


@rewrites(*INDEXED)
def guard_indices(node: ir.Node, build: Builder) -> None:
    """Check that indices are in range. Compiled code would read or write wherever they point."""
    indices, limits = node.inputs[1], index_limits(node, build)
    if array_of(indices) is None or array_of(limits) is None:
        is_valid = build.And(
            build.GreaterOrEqual(indices, build.Neg(limits)), build.Less(indices, limits)
        )
        _require(node, build, 1, is_valid, "an index that is out of range")


@rewrites(*_ROWS_OF)
def guard_rows(node: ir.Node, build: Builder) -> None:
    for index, table in _ROWS_OF[operator(node)].items():
        if (rows := input_at(node, index)) is not None:
            count = length(node.inputs[table], 0)
            is_valid = build.And(build.GreaterOrEqual(rows, 0), build.Less(rows, count))
            _require(node, build, index, is_valid, "an index that is out of range")


@rewrites("MaxRoiPool")
def guard_regions(node: ir.Node, build: Builder) -> None:
    """Check each region's first number, which is the index of its sample."""
    samples = build.slice(operand(node, 1), 1, 0, 1)
    is_valid = build.And(build.Greater(samples, -1), build.Less(samples, length(operand(node), 0)))
    _require(node, build, 1, is_valid, "an index that is out of range")


@rewrites("Div", "Mod")
def guard_divisor(node: ir.Node, build: Builder) -> None:
    """Check that an integer divisor is not zero, which would kill the process."""
    divisor = node.inputs[1]
    if divisor is not None and divisor.dtype is not None and divisor.dtype.is_integer():
        _require(node, build, 1, build.Not(build.Equal(divisor, 0)), "a divisor of zero")


def _require(node: ir.Node, build: Builder, index: int, is_valid: ir.Value, fault: str) -> None:
    """Let the node read one of its inputs only once every element of `is_valid` is true."""
    if (settled := array_of(is_valid)) is not None and settled.all():
        return
    flags = build.Where(is_valid, np.float32(0), np.float32(np.nan))
    zeros = _checked(node, flags, f"the {node.op_type} node {node.name!r} got {fault}")
    guarded = operand(node, index)
    node.replace_input_with(index, build.Add(guarded, build.cast(zeros, guarded.dtype)))


def _checked(node: ir.Node, value: ir.Value, message: str) -> ir.Value:
    """Put a check before the node. Its result is the same tensor, and so has the same name."""
    assert node.graph is not None
    result = ir.Value(name=value.name, type=value.type, shape=value.shape)
    check = ir.node(REFUSE_NAN, [value], {"message": message}, domain=DOMAIN, outputs=[result])
    node.graph.insert_before(node, check)
    return result


def _where_nan_is_a_fault(source: ir.Value) -> list[ir.Value]:
    """The tensors to check: the input, or its first layers' inputs if the model tests for NaN."""
    readers: set[ir.Node] = set()  # Up to the first layers.
    reached = [source]
    for value in reached:
        for node, _ in value.uses():
            if node not in readers and node.op_type not in _LAYERS:
                reached += node.outputs
            readers.add(node)
    if any(map(_looks_for_nan, readers)):
        return [x for x in reached if any(node.op_type in _LAYERS for node, _ in x.uses())]
    return [] if all(node.op_type in _TRUE_TO_NAN for node in readers) else [source]


def _looks_for_nan(node: ir.Node) -> bool:
    return node.op_type == "IsNaN" or (node.op_type == "Equal" and len(set(node.inputs)) == 1)
