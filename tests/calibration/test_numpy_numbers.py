import numpy as np

import calib
from tests.graphs import normal, small_resnet


def test_a_limit_from_numpy_can_be_saved(tmp_path):
    data = calib.as_loader(normal(8, 3, 12, 12), batch_size=np.int32(3))
    calib.calibrate(small_resnet(), data, refine="none", limit=np.int64(5)).save(tmp_path / "c")
    assert calib.Calibration.load(tmp_path / "c").samples == 5
