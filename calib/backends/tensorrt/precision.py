"""FP16 for one graph: in its types, or as a builder flag with a list of exceptions."""

import json

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from calib.backends.tensorrt import library
from calib.backends.tensorrt.float32 import float32_nodes
from calib.backends.tensorrt.half import to_half
from calib.backends.tensorrt.narrow_types import narrow_format
from calib.calibration import Calibration
from calib.graph.editing import operator
from calib.logs import silenced

_HALF_SCALES_OPSET = 19
_EXCEPTIONS = "calib.float32"  # The key in a model's metadata.


def allow_half(model: ir.Model, calibration: Calibration, *, calibrated: bool) -> None:
    """Convert the model, or note in it what the builder has to keep in float32.

    `calibrated` says that an INT8 calibrator is used, which a strongly typed network cannot have.
    """
    kept = _exceptions(model, calibration)
    installed = library.find()
    if narrow_format(model):
        by_flag = False
    elif calibrated or (installed and installed.before_10):
        by_flag = True
    else:  # TensorRT 10 takes both ways. Only types let the saved file carry the exceptions.
        by_flag = installed is not None and not installed.strongly_typed and not kept
    if by_flag:
        model.metadata_props[_EXCEPTIONS] = json.dumps(sorted(kept))
        return
    if _raise_opset_for_scales(model):
        kept = _exceptions(model, calibration)
    to_half(model, kept)


def flag_exceptions(model: ir.Model) -> set[str] | None:
    """The nodes that stay float32, if this model gets its FP16 from the builder's flag."""
    noted = model.metadata_props.get(_EXCEPTIONS)
    return None if noted is None else set(json.loads(noted))


def _exceptions(model: ir.Model, calibration: Calibration) -> set[str]:
    ShapeInferencePass(strict_mode=False)(model)
    return float32_nodes(model.graph, calibration)


def _raise_opset_for_scales(model: ir.Model) -> bool:
    from onnxscript import version_converter

    is_quantized = any(operator(node) == "QuantizeLinear" for node in model.graph)
    if not is_quantized or model.opset_imports[""] >= _HALF_SCALES_OPSET:
        return False
    with silenced(version_converter.__name__):
        version_converter.convert_version(model, _HALF_SCALES_OPSET, fallback=True)
    model.ir_version = max(model.ir_version, 9)
    return True
