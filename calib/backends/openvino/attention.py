"""ONNX's Attention where several heads of the queries share one of the keys and values."""

import onnx_ir as ir

from calib.backends.rewrites import Builder, attribute, rewrites
from calib.backends.rewrites.values import length, operand
from calib.graph.editing import input_at


@rewrites("Attention")
def _state_the_heads(node: ir.Node, build: Builder) -> None:
    """Reshape the inputs to state their head counts.

    OpenVINO's importer can lose them, as after a rotary embedding, and then misses the grouping.
    """
    for index in range(3):
        x = operand(node, index)
        node.replace_input_with(index, build.Reshape(x, [0, length(x, 1), 0, length(x, 3)]))


@rewrites("Attention")
def _stack_the_queries(node: ir.Node, build: Builder) -> ir.Value:
    """Stack each group's query heads as more rows of one head, so the KV cache is not repeated."""
    queries, keys, values = (operand(node, index) for index in range(3))
    heads, groups, mask = length(queries, 1), length(keys, 1), input_at(node, 3)
    stacked = build.Reshape(queries, [0, groups, -1, length(queries, 3)])
    if mask is not None:
        rows = build.Concat(build.Shape(queries, start=2, end=3), [1], axis=0)
        mask = build.Tile(build.Expand(mask, rows), [1, 1, heads // groups, 1])
    mixed = build.Attention(stacked, keys, values, *filter(None, [mask]), **node.attributes)
    return build.Reshape(mixed, [0, heads, -1, length(values, 3)])


def _is_grouped(node: ir.Node) -> bool:
    shapes = [operand(node, index).shape for index in range(3)]
    if not all(x and len(x) == 4 and x.is_static(1) and x.is_static(3) for x in shapes):
        return False
    return length(operand(node, 0), 1) != length(operand(node, 1), 1)


def _treats_rows_alike(node: ir.Node) -> bool:
    """Whether only a mask, which is the same for all heads, tells one query from another."""
    mask = input_at(node, 3)
    if mask is not None and (mask.shape is None or len(mask.shape) != 4 or mask.shape[1] != 1):
        return False
    has_more = any(node.inputs[4:]) or any(each.name for each in node.outputs[1:])
    return not has_more and not attribute(node, "is_causal")


GROUPED_HEADS = (
    _stack_the_queries.when(_is_grouped).when(_treats_rows_alike),
    _state_the_heads.when(_is_grouped),
)
