"""Keeping a calibration's scales with the model that they describe."""

import onnx_ir as ir

from calib.calibration import Calibration
from calib.errors import CalibrationError
from calib.graph import Model, ModelSource, load_model, torch_export


def check_pair(calibration: Calibration, model: ModelSource | None) -> None:
    """Refuse scales unless they fit `model`, which is what TensorRT will parse, where known."""
    if model is not None:
        if not torch_export.is_module(model):
            model = load_model(model)
            if _is_adjusted(model, calibration):
                return
        calibration.model_for(model)
    if calibration.adjustments.rescalings:
        raise CalibrationError(
            "the calibration rescaled some tensors, so its scales do not fit the original model. "
            'Run calibration.adjusted(model, rounded=True).save("adjusted.onnx"), pass '
            'model="adjusted.onnx" here, and let TensorRT parse that file. To keep the original, '
            'calibrate with refine="none", or drop the refinement with `with_calibrator`'
        )


def _is_adjusted(model: Model, calibration: Calibration) -> bool:
    """A calibration knows the weights of the original only, so this goes by the graph."""
    adjustments = calibration.adjustments
    tensors = ir.convenience.create_value_mapping(model.source.graph)
    return (
        bool(adjustments.rescalings or adjustments.roundings)
        and model.fingerprint != calibration.fingerprint
        and [spec.name for spec in model.inputs] == [spec.name for spec in calibration.inputs]
        and calibration.ranges.keys() <= tensors.keys()
    )
