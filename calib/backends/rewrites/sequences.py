"""Resolving sequences of tensors, where the graph shows what their members are."""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import UnsupportedError, array_of, attribute, known, length
from calib.graph.editing import input_at, made_by


@rewrites("SplitToSequence")
def _split(node: ir.Node, build: Builder) -> ir.Value:
    x, axis, sizes = node.inputs[0], attribute(node, "axis", 0), known(node, 1, np.int64(1))
    if sizes.ndim == 0:
        total = length(x, axis)
        sizes = np.diff([*range(0, total, sizes.item()), total])
    parts = build.several(len(sizes), "Split", x, sizes.tolist(), axis=axis)
    if input_at(node, 1) is None and not attribute(node, "keepdims", 1):
        parts = [build.Squeeze(part, [axis]) for part in parts]
    return build.SequenceConstruct(*parts)


@rewrites("ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength")
def _use(node: ir.Node, build: Builder) -> ir.Value | None:
    source = _source(node)
    assert source is not None
    members = list(source.inputs)
    if node.op_type == "SequenceLength":
        return build.constant(np.int64(len(members)))
    if node.op_type == "ConcatFromSequence":
        axis = attribute(node, "axis")
        if attribute(node, "new_axis", 0):
            members = [build.Unsqueeze(each, [axis]) for each in members]
        return build.Concat(*members, axis=axis)
    if node.op_type == "SequenceInsert":
        members.insert(known(node, 2, np.int64(len(members))).item(), node.inputs[1])
        return build.SequenceConstruct(*members)
    position = known(node, 1, np.int64(-1)).item()
    if not -len(members) <= position < len(members):
        raise UnsupportedError(f"its sequence has no position {position}")
    member = members.pop(position)
    if node.op_type == "SequenceAt":
        return member
    return build.SequenceConstruct(*members) if members else build.SequenceEmpty()


def _source(node: ir.Node) -> ir.Node | None:
    """The node that lists the members of this one's sequence."""
    source = made_by(node.inputs[0], "SequenceConstruct", "SequenceEmpty", "Identity")
    return _source(source) if source is not None and source.op_type == "Identity" else source


def _has_known_position(node: ir.Node) -> bool:
    position = input_at(node, 2 if node.op_type == "SequenceInsert" else 1)
    return position is None or array_of(position) is not None


def _has_known_parts(node: ir.Node) -> bool:
    x = node.inputs[0]
    return x is not None and x.shape is not None and x.shape.is_static(attribute(node, "axis", 0))


# Nodes that these leave may be resolved in a later round, once a loop around them is written out.
SEQUENCE_RULES = (
    _split.when(_has_known_position).when(_has_known_parts),
    _use.when(_has_known_position).when(_source),
)
