"""The fingerprints in calibration files of version 1. They must stay exactly as they are."""

import hashlib
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph import Model


def fingerprint(model: Model) -> str:
    """What version 1 would have stored for the model. It never equals a later fingerprint."""
    return _of_graph(model.source) if model.module is None else _of_module(model.module)


def _of_graph(model: ir.Model) -> str:
    digest = hashlib.sha256()
    for node in model.graph.all_nodes():
        _add_node(digest, node)
    for function in model.functions.values():
        for node in function.all_nodes():
            _add_node(digest, node)
    for graph in model.graphs():
        for name, value in sorted(graph.initializers.items()):
            digest.update(name.encode())
            _add_tensor(digest, value.const_value)
    return digest.hexdigest()


def _of_module(module: Any) -> str:
    import torch

    digest = hashlib.sha256()
    digest.update(repr([(n, type(part).__name__) for n, part in module.named_modules()]).encode())
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(repr((name, tuple(tensor.shape))).encode())
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _add_node(digest: "hashlib._Hash", node: ir.Node) -> None:
    wiring = [value and value.name for value in (*node.inputs, None, *node.outputs)]
    digest.update(repr((node.domain, node.op_type, wiring)).encode())
    for name, attribute in sorted(node.attributes.items()):
        if isinstance(attribute.value, ir.TensorProtocol):
            _add_tensor(digest, attribute.value)
        elif attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            digest.update(repr((name, np.asarray(attribute.value).tolist())).encode())


def _add_tensor(digest: "hashlib._Hash", tensor: ir.TensorProtocol | None) -> None:
    if tensor is not None and tensor.dtype != ir.DataType.STRING:
        digest.update(repr((int(tensor.dtype), tensor.shape.numpy())).encode())
        digest.update(tensor.tobytes())
