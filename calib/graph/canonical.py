"""Rewriting operators into the forms that integer kernels expect."""

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, constant, input_at, operator


def simplify_gemms(graph: ir.Graph) -> None:
    """Fold alpha and beta into the constants, and make the bias a vector, for integer kernels."""
    editor = Editor(graph)
    for node in graph:
        weights = constant(node.inputs[1]) if operator(node) == "Gemm" else None
        if weights is None:
            continue
        alpha = node.attributes.pop("alpha", None)
        if alpha is not None and alpha.value != 1:
            scaled = (weights * alpha.value).astype(weights.dtype)
            node.replace_input_with(1, editor.constant(f"{node.outputs[0].name}_weight", scaled))
        bias = constant(input_at(node, 2))
        if bias is None or bias.shape[:-1] not in ((), (1,)):
            continue
        beta = node.attributes.get_float("beta", 1.0)
        node.attributes.pop("beta", None)
        channels = weights.shape[0 if node.attributes.get_int("transB", 0) else 1]
        if beta != 1 or bias.shape != (channels,):
            vector = np.broadcast_to(bias.reshape(-1) * beta, channels).astype(bias.dtype)
            node.replace_input_with(2, editor.constant(f"{node.outputs[0].name}_bias", vector))


def name_global_pooling(graph: ir.Graph) -> None:
    """Turn a ReduceMean over an image into GlobalAveragePool, which has an integer kernel."""
    for node in graph:
        data = input_at(node, 0)
        if operator(node) != "ReduceMean" or data is None or len(data.shape or ()) != 4:
            continue
        axes = node.attributes.get_ints("axes", constant(input_at(node, 1)))
        over_image = axes is not None and sorted(axis % 4 for axis in axes) == [2, 3]
        if over_image and node.attributes.get_int("keepdims", 1) == 1:
            node.op_type = "GlobalAveragePool"
            node.attributes.clear()
            node.resize_inputs(1)
