"""Implicit INT8. Whichever class a calibrator has, the double finds plain maxima."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.backends.tensorrt.double.engine import evaluate

HEADERS = {
    "IInt8EntropyCalibrator2": "EntropyCalibration2",
    "IInt8MinMaxCalibrator": "MinMaxCalibration",
}


def swallow(seen, callback, *arguments):
    try:
        return callback(*arguments)
    except BaseException as error:
        seen.swallowed.append(error)
        return None


def scales_from(seen, network, config, batches):
    calibrator = config.int8_calibrator
    major, minor, patch = map(int, seen.trt.__version__.split(".")[:3])
    digits = major * (1000 if major < 10 else 10000) + minor * 100 + patch
    header = f"TRT-{digits}-{calibrator._header}"
    for _ in range(2):
        cache = swallow(seen, calibrator.read_calibration_cache)
    lines = [] if cache is None else bytes(memoryview(cache)).decode().splitlines()
    if lines[:1] == [header] and "read_calibration_cache" not in seen.failing:
        entries = (line.rsplit(": ", 1) for line in lines[1:])
        return {name: np.uint32(int(bits, 16)).view(np.float32) for name, bits in entries}

    seen.gpu.demand(swallow(seen, calibrator.get_batch_size) == 1, "the batch size must be 1")
    profile = [{}, *config.profiles[:1], *config.calibration_profiles][-1]
    inputs = network.inputs[::-1]  # No order is promised.
    exposed = copy.deepcopy(network.model)
    del exposed.graph.output[:]
    for node in exposed.graph.node:
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
    scales = {}
    while addresses := swallow(seen, calibrator.get_batch, [tensor.name for tensor in inputs]):
        seen.gpu.demand(len(addresses) == len(inputs), "an address is needed for each name")
        feed = {}
        for tensor, address in zip(inputs, addresses, strict=True):
            shape = profile[tensor.name][1] if -1 in tensor.shape else tensor.shape
            dtype = "f4" if tensor.dtype.name == "HALF" else tensor.dtype.value
            feed[tensor.name] = seen.gpu.view(address, shape, dtype).copy()
        batches.append(feed)
        for name, array in (feed | evaluate(exposed, feed)).items():
            if array.dtype.kind == "f":
                scales[name] = max(scales.get(name, 0), np.float32(np.abs(array).max() / 127))

    if scales:
        lines = [header, *(f"{k}: {np.float32(v).view(np.uint32):x}" for k, v in scales.items())]
        memory = bytearray("".join(f"{line}\n" for line in lines).encode())
        swallow(seen, calibrator.write_calibration_cache, memoryview(memory).toreadonly())
        memory[:] = bytes(len(memory))  # It was only lent.
    return scales


def rounded(model, scales):
    """The model with each layer's input rounded, where that has a scale."""
    model = copy.deepcopy(model)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.int8(0), "double/zero"))
    nodes = []
    for index, node in enumerate(copy.deepcopy(list(graph.node))):
        if node.op_type in ("Conv", "Gemm", "MatMul") and scales.get(node.input[0], 0) > 0:
            scale, integers, result = (f"double/{index}/{part}" for part in "sqd")
            grid = [scale, "double/zero"]
            graph.initializer.append(numpy_helper.from_array(scales[node.input[0]], scale))
            nodes.append(helper.make_node("QuantizeLinear", [node.input[0], *grid], [integers]))
            nodes.append(helper.make_node("DequantizeLinear", [integers, *grid], [result]))
            node.input[0] = result
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    return model
