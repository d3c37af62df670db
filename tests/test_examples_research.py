"""The examples for researchers, run as a user runs them."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.graphs import normal, small_resnet
from tests.test_examples import EXAMPLES


def run(example, folder):
    onnx.save(small_resnet(), folder / "model.onnx")
    np.save(folder / "x.npy", normal(16, 3, 12, 12))
    command = [sys.executable, EXAMPLES / example, "model.onnx", "x.npy"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.slow
def test_relax_module(tmp_path):
    before, after, difference = run("relax_module.py", tmp_path)
    assert "'relax.nn.conv2d': 3" in before
    assert "relax.call_tir" in after and "conv2d" not in after
    assert float(difference.split()[-1].rstrip("%")) < 1


def test_scales(tmp_path):
    lines = run("scales.py", tmp_path)
    assert [line.split(":")[0] for line in lines] == ["stem", "inner", "outer", "head"]
    assert all(line.endswith("weights up to 127") for line in lines)
