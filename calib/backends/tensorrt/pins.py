"""Keeping layers in float32 where the builder picks precisions, as in TensorRT 8.6 and 10."""

from collections.abc import Collection, Iterator
from typing import Any

import onnx_ir as ir

from calib.backends.tensorrt.library import Library
from calib.graph.editing import QDQ, made_by, operator


def pin_to_float32(
    library: Library, network: Any, config: Any, graph: ir.Graph, nodes: Collection[str]
) -> None:
    """Bind the builder to float32 for all the layers that its parser made of these nodes."""
    trt = library.trt
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    producers = {tensor.name: layer for layer in layers for tensor in _outputs(layer)}
    results = {value.name for node in graph for value in node.outputs}
    for node in graph:
        if node.name not in nodes or operator(node) in QDQ:
            continue
        is_int8 = any(made_by(value, *QDQ) for value in node.inputs)
        for layer in _layers_of(node, producers, results):
            floats = [i for i, each in enumerate(_outputs(layer)) if each.dtype == trt.float32]
            for index in floats:
                layer.set_output_type(index, trt.float32)
            if floats and not is_int8:
                layer.precision = trt.float32


def _layers_of(
    node: ir.Node, producers: dict[str, Any], results: Collection[str | None]
) -> Iterator[Any]:
    """The TensorRT layers made from a node, found by tensor name, as many layers have none."""
    pending, met = [value.name for value in node.outputs], set()
    while pending:
        name = pending.pop()
        if name is None or name in met or name not in producers:
            continue
        met.add(name)
        layer = producers[name]
        yield layer
        inputs = (layer.get_input(index) for index in range(layer.num_inputs))
        pending += [each.name for each in inputs if each is not None and each.name not in results]


def _outputs(layer: Any) -> list[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]
