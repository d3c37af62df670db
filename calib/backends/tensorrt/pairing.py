"""Keeping a calibration's scales with the model that they describe."""

import onnx_ir as ir

from calib.backends.tensorrt.misreads import check_for_version, respell
from calib.calibration import Calibration
from calib.calibration.result import is_adjusted, mark_adjusted
from calib.errors import CalibrationError
from calib.files import PathLike, atomic_write
from calib.graph import Model, ModelSource, load_model, torch_export
from calib.graph.storage import write_onnx

_WRITE_IT = (
    'run calib.tensorrt.write_model(model, calibration, "adjusted.onnx"), pass '
    'model="adjusted.onnx" here, and let TensorRT parse that file'
)


def write_model(model: ModelSource, calibration: Calibration, path: PathLike) -> None:
    """Write the float model that TensorRT is to parse beside the calibration's scales.

    It is `calibration.adjusted(model, rounded=True)`, rewritten so that TensorRT 8.6 reads it.
    """
    calibration.in_8_bits()  # It refuses the formats that a calibrator cannot have.
    adjusted = model_for_scales(calibration, model)
    with atomic_write(path, "model") as scratch:
        write_onnx(adjusted, scratch)


def model_for_scales(calibration: Calibration, model: ModelSource) -> ir.Model:
    adjusted = calibration.adjusted(model, rounded=True).onnx.clone()
    respell(adjusted)
    mark_adjusted(adjusted, calibration)
    return adjusted


def check_pair(
    calibration: Calibration, model: ModelSource | None, version: str
) -> ir.Graph | None:
    """The graph of `model`, which this TensorRT will parse, unless the scales do not fit it."""
    calibration.in_8_bits()  # Refuse other formats first, since no choice of model would help.
    is_file = model is not None and not torch_export.is_module(model)
    loaded = load_model(model) if is_file else model
    if not (isinstance(loaded, Model) and is_adjusted(loaded, calibration)):
        loaded = None if model is None else calibration.model_for(loaded)
        if calibration.adjustments.rescalings:
            raise CalibrationError(
                "the calibration rescaled some tensors, so its scales do not fit the original "
                f'model; {_WRITE_IT}. To keep the original, calibrate with refine="none", or '
                "drop the refinement with `with_calibrator`"
            )
    if not isinstance(loaded, Model):
        if calibration.excluded and not calibration.node_outputs:  # As in a version 1 file.
            raise CalibrationError(
                "this calibration does not say which tensors its excluded nodes read, and those "
                "must get no scale; give the model too, with model= or --model"
            )
        return None
    if is_file:
        check_for_version(loaded.source, version, _WRITE_IT)
    return loaded.onnx.graph
