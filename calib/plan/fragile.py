"""Tensors that must not be quantized, for backends that place quantization on their own."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from calib.graph.editing import constant, made_by, name_of, operator
from calib.graph.operators import Role, role
from calib.graph.patterns import MASKING
from calib.graph.rules import as_layer


def fragile_tensors(graph: ir.Graph, excluded: Collection[str]) -> tuple[str, ...]:
    """Masked logits, concatenated model outputs, and the tensors around excluded nodes."""
    fragile = [value for node in graph if node.name in excluded for value in _around(node)]
    fragile += [value for value in graph.outputs if made_by(value, "Concat")]
    for node in graph:
        logits = node.inputs[0] if operator(node) == "Softmax" else None
        if logits is not None and (masking := made_by(logits, *MASKING)):
            sources = (value and value.producer() for value in masking.inputs)
            if not any(source and as_layer(source) for source in sources):  # Else it adds a bias.
                fragile += [logits, *filter(None, masking.inputs)]
    return tuple(dict.fromkeys(name_of(value) for value in fragile if value.name))


def _around(node: ir.Node) -> Iterator[ir.Value]:
    """The tensors that must lack a scale for the node to stay float, however it is fused.

    Its output is not enough, since that vanishes when a Relu or an Add is fused in. So its inputs
    are included, back through any reshape or Pad from which a scale could be borrowed.
    """
    yield from node.outputs
    for value in node.inputs:
        while value is not None and constant(value) is None:
            yield value
            source = value.producer()
            folds_in = source and (role(source) is Role.MOVE or operator(source) == "Pad")
            value = source.inputs[0] if source and folds_in else None
