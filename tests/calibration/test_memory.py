import gc
import tracemalloc

import calib
from tests.graphs import normal, parse


def test_no_copy_of_the_weights_outlives_a_calibration(tmp_path):
    model = parse("(float[N, 1024] x) => (float[N, 1280] y) { y = MatMul(x, w) }", w=(1024, 1280))
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    data = normal(4, 1024)
    calib.calibrate(path, data, refine="none")  # It imports what it needs.
    gc.disable()  # Left to itself, the collector may come much later.
    tracemalloc.start()
    try:
        calibration = calib.calibrate(path, data, refine="none")
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert calibration.ranges
    assert held < 2**20 < 4 * 1024 * 1280 < peak
