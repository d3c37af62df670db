"""What the parser makes of a model, and what the builder's FP16 flag may then do to it."""

import copy
from types import SimpleNamespace

import onnx
from onnx import TensorProto, helper


def as_8_reads(model):
    """TensorRT 8.6 takes any opset for 17, and passes over what it does not look for."""
    model = copy.deepcopy(model)
    model.opset_import[0].version = min(model.opset_import[0].version, 17)
    for node in model.graph.node:
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            del node.input[1:]
        known = onnx.defs.get_schema(node.op_type, 17).attributes
        for each in list(node.attribute):
            if each.name not in known or node.op_type == "Shape":
                node.attribute.remove(each)
        if node.op_type == "Trilu" and not node.attribute:
            node.attribute.append(helper.make_attribute("upper", 0))
    return model


class Layer:
    def __init__(self, inputs, outputs):
        self.get_input, self.num_inputs = inputs.__getitem__, len(inputs)
        self.get_output, self.num_outputs = outputs.__getitem__, len(outputs)
        self.precision, self.output_types = None, {}

    def set_output_type(self, index, dtype):
        self.output_types[index] = dtype


def parse_layers(trt, model):
    """A layer for each node and each constant. The constants' tensors get names of their own."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    floats = _floats(graph)
    renamed = {t.name: f"(Unnamed Layer* {i})_output" for i, t in enumerate(graph.initializer)}

    def tensors(names):
        kinds = {True: trt.DataType.FLOAT, False: trt.DataType.INT32}
        return [
            SimpleNamespace(name=renamed.get(name, name), dtype=kinds[name in floats])
            if name
            else None
            for name in names
        ]

    nodes = [Layer(tensors(node.input), tensors(node.output)) for node in graph.node]
    return nodes + [Layer([], tensors([name])) for name in renamed]


def in_half(model, layers, obeys):
    """Every layer reads and writes FP16, unless the builder has to obey another precision."""
    model = copy.deepcopy(model)
    graph, floats = model.graph, _floats(onnx.shape_inference.infer_shapes(model).graph)
    pinned = {
        layer.get_output(0).name: layer for layer in layers if obeys and layer.num_outputs == 1
    }
    nodes = []

    def round_to(source, result):
        nodes.append(helper.make_node("Cast", [source], [f"{result}/16"], to=TensorProto.FLOAT16))
        nodes.append(helper.make_node("Cast", [f"{result}/16"], [result], to=TensorProto.FLOAT))

    for number, node in enumerate(copy.deepcopy(list(graph.node))):
        layer, result = pinned.get(node.output[0]), node.output[0]
        is_rounding = node.op_type in ("QuantizeLinear", "DequantizeLinear")
        for index, name in enumerate(node.input):
            if name in floats and not is_rounding and not (layer and layer.precision):
                node.input[index] = f"half/{number}/{index}"
                round_to(name, node.input[index])
        nodes.append(node)
        if result in floats and not is_rounding and not (layer and layer.output_types):
            node.output[0] = f"half/{number}"
            round_to(node.output[0], result)
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _floats(graph):
    values = [*graph.input, *graph.value_info, *graph.output]
    return {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT} | {
        tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT
    }
