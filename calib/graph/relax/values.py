"""What the rules that tidy a translated graph share."""

from collections.abc import Sequence

import onnx_ir as ir


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def known_sizes(value: ir.Value) -> list[object]:
    """Sizes that compare equal only where they are known to be."""
    sizes = value.shape if value.shape is not None else [ir.SymbolicDim(None)]
    return [size if isinstance(size, int) else size.value or object() for size in sizes]


def rewrite(
    node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], *attributes: ir.Attr
) -> None:
    """Make the node another operator. It and its result keep their names."""
    node.op_type = op_type
    node.attributes.clear()
    node.attributes.update({each.name: each for each in attributes})
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
