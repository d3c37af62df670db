"""Padding that a model computes from an image's size, as TensorFlow's "same" is exported.

Constant folding gives up on a shape with any dynamic axis, such as the batch. A Pad that is not
folded becomes a float copy between two integer layers.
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


def spell_out_dilated_padding(graph: ir.Graph) -> None:
    """Turn a dilated Conv's `auto_pad` into `pads`. onnxscript's rule forgets the dilation."""
    for node in graph.all_nodes():
        mode = node.attributes.get_string("auto_pad", "") if operator(node) == "Conv" else ""
        dilations = node.attributes.get_ints("dilations", ()) if mode.startswith("SAME") else ()
        if max(dilations, default=1) == 1:
            continue
        image, weights = (list(value.shape or ())[2:] for value in node.inputs[:2] if value)
        kernel = node.attributes.get_ints("kernel_shape", weights)
        if image and kernel and all(isinstance(size, int) for size in (*image, *kernel)):
            sizes, strides = np.array(image), np.array(node.attributes.get_ints("strides", 1))
            reach = (np.array(kernel) - 1) * dilations + 1
            total = np.maximum((sizes - 1) // strides * strides + reach - sizes, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            del node.attributes["auto_pad"]
            node.attributes.add(ir.AttrInt64s("pads", np.append(before, total - before).tolist()))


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
