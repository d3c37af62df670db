"""Subclassing the real calibrator classes, which needs TensorRT 8.5 to 10 but no GPU.

Opt in by naming, in CALIB_TENSORRT_PYTHON, an interpreter that has it and calib's dependencies.
"""

import os
import subprocess
from pathlib import Path

import pytest

PYTHON = os.environ.get("CALIB_TENSORRT_PYTHON")
SCRIPT = """
import tensorrt as trt

import calib
import calib.tensorrt
from calib.backends.tensorrt.cache import parse_cache
from tests.graphs import normal, small_resnet

model, x = small_resnet(), normal(4, 3, 12, 12)
calibration = calib.calibrate(model, x, refine="none")
kinds = trt.CalibrationAlgoType
for algorithm, kind in (
    ("entropy", kinds.ENTROPY_CALIBRATION_2),
    ("minmax", kinds.MINMAX_CALIBRATION),
):
    serving = calib.tensorrt.calibrator(model, calibration, algorithm=algorithm)
    streaming = calib.tensorrt.calibrator(model, x, algorithm=algorithm)
    for calibrator in (serving, streaming):
        assert isinstance(calibrator, trt.IInt8Calibrator)
        # Called on the base class, these go through C++ and back.
        assert trt.IInt8Calibrator.get_algorithm(calibrator) == kind
        assert trt.IInt8Calibrator.get_batch_size(calibrator) == 1
    assert streaming.read_calibration_cache() is None
    cache = parse_cache(serving.read_calibration_cache(), algorithm)
    assert abs(cache.scales["x"] / calibration.qparams("x", "symmetric").scale - 1) < 1e-6
    print(cache.algorithm)
"""


@pytest.mark.skipif(not PYTHON, reason="CALIB_TENSORRT_PYTHON is not set")
def test_the_real_classes_are_subclassed():
    root = Path(__file__).parents[3]
    result = subprocess.run([PYTHON, "-c", SCRIPT], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["EntropyCalibration2", "MinMaxCalibration"]
