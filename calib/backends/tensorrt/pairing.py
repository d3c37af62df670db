"""Keeping a calibration's scales with the model that they describe."""

from calib.calibration import Calibration
from calib.calibration.result import is_adjusted
from calib.errors import CalibrationError
from calib.graph import ModelSource, load_model, torch_export


def check_pair(calibration: Calibration, model: ModelSource | None) -> None:
    """Refuse scales unless they fit `model`, which is what TensorRT will parse, where known."""
    if model is not None:
        if not torch_export.is_module(model):
            model = load_model(model)
            if is_adjusted(model, calibration):
                return
        calibration.model_for(model)
    if calibration.adjustments.rescalings:
        raise CalibrationError(
            "the calibration rescaled some tensors, so its scales do not fit the original model. "
            'Run calibration.adjusted(model, rounded=True).save("adjusted.onnx"), pass '
            'model="adjusted.onnx" here, and let TensorRT parse that file. To keep the original, '
            'calibrate with refine="none", or drop the refinement with `with_calibrator`'
        )
