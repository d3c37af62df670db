"""Post-training INT8 calibration: calibrate once, run on any backend, compare side by side."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from calib.analysis import *  # noqa: F403
    from calib.backends.quantized import QuantizedModel as QuantizedModel
    from calib.backends.quantized import quantize as quantize
    from calib.backends.quantized_pretrained import QuantizedPretrained as QuantizedPretrained
    from calib.calibration import *  # noqa: F403
    from calib.calibrators import *  # noqa: F403
    from calib.comparison import *  # noqa: F403
    from calib.data import *  # noqa: F403
    from calib.errors import *  # noqa: F403
    from calib.formats import *  # noqa: F403
    from calib.graph import *  # noqa: F403
    from calib.interface.base import Backend as Backend
    from calib.interface.base import Program as Program
    from calib.interface.base import Runner as Runner
    from calib.interface.lookup import backend as backend
    from calib.plan.decisions import PlannedLayer as PlannedLayer
    from calib.plan.placement import Kernel as Kernel
    from calib.plan.placement import Placement as Placement
    from calib.plan.plan import Plan as Plan
    from calib.plan.tables import PlannedTable as PlannedTable
    from calib.stats import TensorStatistics as TensorStatistics
    from calib.sweeps import *  # noqa: F403

# Names are imported on first use, so that `import calib` and `calib --help` are instant.
_PUBLIC = {
    "calib.data": "BatchedDataLoader DataLoader Preprocess as_loader image_folder random_loader",
    "calib.graph": "Model load_model",
    "calib.stats": "TensorStatistics",
    "calib.calibrators": "AverageMax Calibrator Entropy Global MSE MinMax MovingAverage Percentile",
    "calib.formats": "Encoding Format LayerFormat QParams",
    "calib.plan.placement": "Kernel Placement",
    "calib.plan.decisions": "PlannedLayer",
    "calib.plan.plan": "Plan",
    "calib.plan.tables": "PlannedTable",
    "calib.calibration": "Calibration calibrate",
    "calib.interface.lookup": "backend",
    "calib.interface.base": "Backend Program Runner",
    "calib.backends.quantized": "QuantizedModel quantize",
    "calib.backends.quantized_pretrained": "QuantizedPretrained",
    "calib.comparison": "Report Row compare task",
    "calib.analysis": "LayerSensitivity Sensitivity Tuning inspect tune",
    "calib.sweeps": "SweepResults sweep",
    "calib.errors": "BackendError BackendUnavailableError CalibError CalibWarning CalibrationError "
    "DataError ModelError OptionError",
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names.split()}
_SUBMODULES = ("huggingface", "progress", "refine", "relax", "relay", "tensorrt")
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"calib.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'calib' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]
