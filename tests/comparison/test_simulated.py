import pytest

import calib
from calib.backends.tensorrt import TensorRTBackend
from tests.graphs import normal, small_resnet


@pytest.fixture
def compare(monkeypatch):
    def no_gpu(self):
        raise calib.BackendUnavailableError("there is no GPU")

    monkeypatch.setattr(TensorRTBackend, "require", no_gpu)
    model, data = small_resnet(), normal(8, 3, 12, 12)
    calibration = calib.calibrate(model, data)
    return lambda **options: calib.compare(
        model, calibration, data, backends=["tensorrt"], **options
    )


def test_with_no_gpu_tensorrt_has_accuracy_and_no_speed(compare):
    report = compare(max_drop=0.5)
    fp32, int8 = report.rows
    assert (fp32.status, int8.status, int8.scheme) == ("simulated", "simulated", "symmetric")
    assert 28 < int8.sqnr_db < 60
    assert (fp32.fps, int8.fps, int8.latency_ms, int8.speedup) == (None,) * 4
    assert report.exit_status == 0
    assert "pass (simulated)" in str(report)
    assert "there is no GPU" in str(report)


def test_a_simulated_row_is_gated_and_fp16_is_not_simulated(compare):
    fp16, int8 = compare(precisions=["fp16", "int8"], min_sqnr_db=90).rows
    assert (fp16.status, fp16.passed) == ("unavailable", False)
    assert (int8.status, int8.passed) == ("simulated", False)
