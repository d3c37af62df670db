"""The sizes that an operator needs to be equal, though a graph may express them differently."""

from collections.abc import Sequence

import onnx_ir as ir

from calib.backends.tvm.importer.facts import Facts
from calib.backends.tvm.sizes import Size, Sizes

_BROADCASTING = frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor""".split()  # noqa: SIM905
)


def agreed_shapes(node: ir.Node, shapes: Sequence[Sizes], facts: Facts) -> list[Sizes]:
    """The shapes of the node's inputs, with one expression for sizes that must be equal."""
    if node.op_type in _BROADCASTING:
        shapes = broadcastable(shapes, facts)
    elif node.op_type == "MatMul" and min(map(len, shapes)) > 1:
        (*_, rows, depth), (*_, other, columns) = shapes
        left, right = broadcastable([shape[:-2] for shape in shapes], facts)
        depth = _common([depth, other], facts)
        shapes = [(*left, rows, depth), (*right, depth, columns)]
    elif node.op_type == "Concat":
        joined = node.attributes.get_int("axis", 0) % len(shapes[0])
        axes = enumerate(zip(*shapes, strict=True))
        common = [0 if axis == joined else _common(sizes, facts) for axis, sizes in axes]
        shapes = [(*common[:joined], x[joined], *common[joined + 1 :]) for x in shapes]
    return [tuple(map(facts.settled, shape)) for shape in shapes]


def broadcastable(shapes: Sequence[Sizes], facts: Facts) -> list[Sizes]:
    """Make the shapes broadcast as they do at the opt shapes: an axis is always 1, or never."""
    agreed = [list(shape) for shape in shapes]
    for axis in range(-max(map(len, shapes)), 0):
        longer = [shape for shape in agreed if len(shape) >= -axis and shape[axis] != 1]
        is_stretching = any(facts.usual(shape[axis]) != 1 for shape in longer)
        for shape in longer:
            if is_stretching and facts.usual(shape[axis]) == 1:
                shape[axis] = _common([1, shape[axis]], facts)
        if longer := [shape for shape in longer if shape[axis] != 1]:
            size = _common([shape[axis] for shape in longer], facts)
            for shape in longer:
                shape[axis] = size
    return [tuple(map(facts.settled, shape)) for shape in agreed]


def _common(sizes: Sequence[Size], facts: Facts) -> Size:
    simplest = min(sizes, key=lambda size: (not isinstance(size, int), len(str(size)), str(size)))
    for size in sizes:
        facts.equate(size, simplest)
    return simplest
