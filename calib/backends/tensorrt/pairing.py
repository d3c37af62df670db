"""Keeping a calibration's scales with the model that they describe."""

from dataclasses import replace

import onnx_ir as ir

from calib.backends.tensorrt.misreads import check_for_version, respell
from calib.calibration import Calibration
from calib.calibration.result import _STAMP, _stamp, is_adjusted
from calib.errors import CalibrationError
from calib.files import PathLike, atomic_write
from calib.graph import ModelSource, load_model, torch_export
from calib.graph.storage import write_onnx

_WRITE_IT = (
    'run calib.tensorrt.write_model(model, calibration, "adjusted.onnx"), pass '
    'model="adjusted.onnx" here, and let TensorRT parse that file'
)


def write_model(model: ModelSource, calibration: Calibration, path: PathLike) -> None:
    """Write the float model that TensorRT is to parse beside the calibration's scales.

    It is `calibration.adjusted(model, rounded=True)`, spelt so that TensorRT 8.6 reads it rightly.
    """
    adjusted = model_for_scales(calibration, model)
    with atomic_write(path, "model") as scratch:
        write_onnx(adjusted, scratch)


def model_for_scales(
    calibration: Calibration, model: ModelSource, float_nodes: tuple[str, ...] = ()
) -> ir.Model:
    """What `write_model` writes. Layers that stay float keep their exact weights."""
    kept = replace(calibration, excluded=(*calibration.excluded, *float_nodes))
    adjusted = kept.adjusted(model, rounded=True).onnx.clone()
    respell(adjusted)
    adjusted.metadata_props[_STAMP] = _stamp(calibration)
    return adjusted


def check_pair(
    calibration: Calibration, model: ModelSource | None, version: str
) -> ir.Graph | None:
    """The graph of `model`, which this TensorRT will parse, unless the scales do not fit it."""
    loaded = None if model is None or torch_export.is_module(model) else load_model(model)
    if loaded is None or not is_adjusted(loaded, calibration):
        if model is not None:
            calibration.model_for(loaded or model)
        if calibration.adjustments.rescalings:
            raise CalibrationError(
                "the calibration rescaled some tensors, so its scales do not fit the original "
                f'model; {_WRITE_IT}. To keep the original, calibrate with refine="none", or '
                "drop the refinement with `with_calibrator`"
            )
    if loaded is None:
        return None
    check_for_version(loaded.source, version, _WRITE_IT)
    return loaded.onnx.graph
