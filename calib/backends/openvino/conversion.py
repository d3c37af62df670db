"""From an ONNX file to OpenVINO's own format, such that it is right with the default settings."""

import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.backends.openvino.library import import_openvino, read_model
from calib.backends.openvino.misreads import RULES
from calib.backends.rewrites import apply_rules
from calib.graph.storage import read_onnx, write_onnx


def convert(source: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="calib-", ignore_cleanup_errors=True) as folder:
        graph = read_onnx(source)
        if apply_rules(graph, RULES, "OpenVINO"):
            source = Path(folder, "model.onnx")
            write_onnx(graph, source)
        del graph
        model = _narrow_doubles(read_model(source))
        _keep_dense_layers_apart(model)
        _keep_precision(model)
        import_openvino().save_model(model, target, compress_to_fp16=False)


def widened_outputs(source: Path) -> list[int]:
    """The outputs that are float64 in the ONNX file, and so float32 in OpenVINO's."""
    outputs = read_onnx(source).graph.outputs
    return [index for index, value in enumerate(outputs) if value.dtype == ir.DataType.DOUBLE]


def _narrow_doubles(model: Any) -> Any:
    """OpenVINO computes float64 in float32, and converts an infinity to a finite number."""
    openvino = import_openvino()
    steps = import_module("openvino.preprocess").PrePostProcessor(model)
    for ports, choose in ((model.inputs, steps.input), (model.outputs, steps.output)):
        for index, port in enumerate(ports):
            if port.get_element_type() == openvino.Type.f64:
                choose(index).tensor().set_element_type(openvino.Type.f32)
    return steps.build()


def _keep_dense_layers_apart(model: Any) -> None:
    """Give each dense layer of fixed shape a third axis.

    With VNNI, OpenVINO joins a chain of such layers into one kernel, which can return garbage. Its
    pass, TokenizeMLPSeqSnippets, takes only layers whose input has at most two axes.
    """
    operators, nodes = import_module("openvino.opset13"), model.get_ordered_ops()
    layers = [node for node in nodes if _is_flat_layer(node)]
    if len(layers) < 2 or not any(node.get_type_name() == "FakeQuantize" for node in nodes):
        return
    for layer in layers:
        axes = list(range(3 - len(layer.get_input_partial_shape(0))))
        result = (_bias_after(layer) or layer).output(0)
        readers, names = result.get_target_inputs(), result.get_names()
        lifted = operators.unsqueeze(layer.input_value(0), axes)
        layer.input(0).replace_source_output(lifted.output(0))
        layer.validate_and_infer_types()
        result.get_node().validate_and_infer_types()
        restored = operators.squeeze(result, axes).output(0)
        result.set_names(set())
        restored.set_names(names)
        for reader in readers:
            reader.replace_source_output(restored)
    model.validate_nodes_and_infer_types()


def _is_flat_layer(node: Any) -> bool:
    if node.get_type_name() != "MatMul":
        return False
    rows, weights = (node.get_input_partial_shape(index) for index in (0, 1))
    return rows.is_static and weights.is_static and len(rows) <= len(weights) == 2


def _bias_after(layer: Any) -> Any:
    """The Add that alone reads the layer, if its other input is no larger than a row."""
    readers = list(layer.output(0).get_target_inputs())
    if len(readers) != 1 or (add := readers[0].get_node()).get_type_name() != "Add":
        return None
    other = add.get_input_partial_shape(1 - readers[0].get_index())
    return add if other.rank.is_static and len(other) <= 1 else None


def _keep_precision(model: Any) -> None:
    """Ask that what is float stays float32, where the CPU has 16 bits or could round on the fly."""
    model.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    for node in model.get_ops():
        node.get_rt_info()["precise_0"] = ""
