"""Padding that a model works out from an image's size, as TensorFlow's "same" is exported.

Constant folding gives up on a shape with one free axis, such as the batch. A Pad that stays is a
float copy between two integer layers.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, constant, made_by, operator


def fix_sizes_behind_pads(graph: ir.Graph) -> bool:
    """Make constants of the fixed sizes that pads are computed from. Say whether there were any."""
    found = {
        node.outputs[0]: sizes
        for node in _behind_pads(graph)
        if (sizes := _fixed_sizes(node)) is not None
    }
    if found:
        editor = Editor(graph)
        for value, sizes in found.items():
            fixed = editor.constant(f"{value.name}_fixed", sizes)
            for node, index in list(value.uses()):
                node.replace_input_with(index, fixed)
    return bool(found)


def _behind_pads(graph: ir.Graph) -> Iterator[ir.Node]:
    """The arithmetic between the Shape nodes and the `pads` inputs."""
    waiting = [node.inputs[1] for node in graph if operator(node) == "Pad"]
    seen = set()
    while waiting:
        value = waiting.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in seen and operator(node) != "Shape":
            seen.add(node)
            waiting.extend(node.inputs)
            yield node


def _fixed_sizes(node: ir.Node) -> np.ndarray | None:
    """What a Gather takes from a shape, unless one of those axes is free."""
    query = made_by(node.inputs[0], "Shape") if operator(node) == "Gather" else None
    if query is None:
        return None
    tensor, axes = query.inputs[0], constant(node.inputs[1])
    if tensor is None or tensor.shape is None or axes is None:
        return None
    shape = tensor.shape[query.attributes.get_int("start") : query.attributes.get_int("end")]
    sizes = np.array([size if isinstance(size, int) else -1 for size in shape], np.int64)
    if np.any(axes >= len(sizes)) or np.any(axes < -len(sizes)) or np.any(sizes[axes] < 0):
        return None
    return np.asarray(sizes[axes])
