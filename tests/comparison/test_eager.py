import numpy as np
import pytest
import torch

from calib.comparison.eager import EagerRunner
from calib.errors import BackendError
from calib.signature import TensorSpec

SPECS = [TensorSpec("x", np.dtype("float32"), ("N", "C"))]


def test_runs_in_eval_mode_and_changes_nothing():
    module = torch.nn.Sequential(
        torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(2, eps=3), torch.nn.Dropout().eval()
    )
    threads = torch.get_num_threads()
    x = np.float32([[-2, 4], [6, 8]])
    runner = EagerRunner(module, SPECS, threads + 1)

    assert runner([x])[0].tolist() == [[0, 2], [3, 4]]
    assert len(runner.time([x], 3)) == 3
    with pytest.raises(BackendError, match="RuntimeError"):
        runner([np.ones((2, 3), np.float32)])

    assert x[0, 0] == -2
    assert [part.training for part in module] == [True, True, False]
    assert module[1].running_mean.tolist() == [0, 0]
    assert torch.get_num_threads() == threads
