"""FP16 for one graph: in its types, or as a builder flag with a list of exceptions."""

import json
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from calib.backends.tensorrt import library
from calib.backends.tensorrt.float32 import float32_nodes
from calib.backends.tensorrt.half import to_half
from calib.calibration import Calibration
from calib.graph.editing import operator
from calib.logs import silenced

_HALF_SCALES_OPSET = 19


def allow_half(model: ir.Model, path: Path, calibration: Calibration, *, calibrated: bool) -> None:
    """Convert the model, or note beside its path what the builder has to keep in float32.

    `calibrated` says that an INT8 calibrator is used, which a strongly typed network cannot have.
    """
    kept = _exceptions(model, calibration)
    installed = library.find()
    if calibrated or (installed and installed.before_10):
        by_flag = True
    else:  # TensorRT 10 takes both ways. Only types let the saved file carry the exceptions.
        by_flag = installed is not None and not installed.strongly_typed and not kept
    if by_flag:
        _list(path).write_text(json.dumps(sorted(kept)))
        return
    if _raise_opset_for_scales(model):
        kept = _exceptions(model, calibration)
    to_half(model, kept)


def flag_exceptions(path: Path) -> list[str] | None:
    """The nodes that stay float32, if this graph gets its FP16 from the builder's flag."""
    return json.loads(_list(path).read_text()) if _list(path).exists() else None


def _exceptions(model: ir.Model, calibration: Calibration) -> set[str]:
    ShapeInferencePass(strict_mode=False)(model)
    return float32_nodes(model.graph, calibration)


def _list(path: Path) -> Path:
    return path.with_suffix(".float32.json")


def _raise_opset_for_scales(model: ir.Model) -> bool:
    from onnxscript import version_converter

    is_quantized = any(operator(node) == "QuantizeLinear" for node in model.graph)
    if not is_quantized or model.opset_imports[""] >= _HALF_SCALES_OPSET:
        return False
    with silenced(version_converter.__name__):
        version_converter.convert_version(model, _HALF_SCALES_OPSET, fallback=True)
    model.ir_version = max(model.ir_version, 9)
    return True
