"""From an ONNX file to OpenVINO's own format, such that it is right with the default settings."""

import tempfile
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.backends.openvino.compressed import compress_blocks
from calib.backends.openvino.fusions import prevent_faulty_fusions
from calib.backends.openvino.layers import respell_layers
from calib.backends.openvino.library import import_openvino, read_model
from calib.backends.openvino.misreads import RULES
from calib.backends.rewrites import apply_rules
from calib.graph.storage import read_onnx, write_onnx


def convert(source: Path, target: Path, any_cpu: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="calib-", ignore_cleanup_errors=True) as folder:
        graph = read_onnx(source)
        group_size = compress_blocks(graph)
        respelt = respell_layers(graph, any_cpu) or group_size is not None
        if apply_rules(graph, RULES, "OpenVINO") or respelt:
            source = Path(folder, "model.onnx")
            write_onnx(graph, source)
        del graph
        model = _narrow_doubles(read_model(source))
        prevent_faulty_fusions(model)
        _keep_precision(model, group_size or 0)
        import_openvino().save_model(model, target, compress_to_fp16=False)


def widened_outputs(source: Path) -> list[int]:
    """The outputs that are float64 in the ONNX file, and so float32 in OpenVINO's."""
    outputs = read_onnx(source).graph.outputs
    return [index for index, value in enumerate(outputs) if value.dtype == ir.DataType.DOUBLE]


def _narrow_doubles(model: Any) -> Any:
    """Make float64 inputs and outputs float32. OpenVINO's own conversion loses infinities."""
    openvino = import_openvino()
    steps = import_module("openvino.preprocess").PrePostProcessor(model)
    for ports, choose in ((model.inputs, steps.input), (model.outputs, steps.output)):
        for index, port in enumerate(ports):
            if port.get_element_type() == openvino.Type.f64:
                choose(index).tensor().set_element_type(openvino.Type.f32)
    return steps.build()


def _keep_precision(model: Any, group_size: int) -> None:
    """Stop OpenVINO from using 16-bit floats, and set its dynamic quantization's group size."""
    model.set_rt_info(str(group_size), ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python has no newer way to say it.
        for node in model.get_ops():
            node.get_rt_info()["precise_0"] = ""
