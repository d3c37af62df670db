"""Tensors that must not be rounded, for backends that take scales and place them on their own."""

from collections.abc import Collection

import onnx_ir as ir

from calib.graph.attention import MASKING
from calib.graph.editing import made_by, name_of, operator
from calib.graph.rules import as_layer


def fragile_tensors(graph: ir.Graph, excluded: Collection[str]) -> tuple[str, ...]:
    """Masked logits, outputs that join unlike values, and the results of excluded nodes."""
    fragile = [value for node in graph if node.name in excluded for value in node.outputs]
    fragile += [value for value in graph.outputs if made_by(value, "Concat")]
    for node in graph:
        logits = node.inputs[0] if operator(node) == "Softmax" else None
        if logits is not None and (masking := made_by(logits, *MASKING)):
            sources = (value and value.producer() for value in masking.inputs)
            if not any(source and as_layer(source) for source in sources):  # That Add is a bias.
                fragile += [logits, *filter(None, masking.inputs)]
    return tuple(dict.fromkeys(name_of(value) for value in fragile if value.name))
