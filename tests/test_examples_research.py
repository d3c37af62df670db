"""The examples for researchers, run as scripts."""

import runpy
import sys

import numpy as np
import onnx
import pytest

from tests.graphs import normal, small_resnet, sqnr
from tests.test_examples import EXAMPLES


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """It gives the lines that an example prints, and the names that it defines."""

    def run(example):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [example, "model.onnx", "x.npy"])
        onnx.save(small_resnet(), "model.onnx")
        np.save("x.npy", normal(16, 3, 12, 12))
        names = runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        return capsys.readouterr().out.splitlines(), names

    return run


@pytest.mark.slow
def test_relax_module(run):
    (before, _, fused, *_, after, difference), _ = run("relax_module.py")
    assert "'relax.nn.conv2d': 3" in before
    assert "'function': 4" in fused
    assert "relax.call_tir" in after and "conv2d" not in after
    assert float(difference.split()[-1].rstrip("%")) < 1


@pytest.mark.slow
def test_relax_pass_changes_the_answers_and_keeps_every_kernel(run):
    import tvm

    import calib
    from tests.backends.tvm.graphs import built, calls

    lines, names = run("relax_pass.py")
    before, capped, batch = names["before"], names["module"], names["samples"][:1]
    assert [line.split(":")[0] for line in lines] == ["calib's", "capped"]
    assert lines[0].split()[-1] != lines[1].split()[-1]
    assert sqnr(built(capped)([batch])[0], names["vm"]["main"](names["x"])[0].numpy()) > 55
    lower = tvm.transform.Sequential(calib.relax.pipeline())
    assert calls(lower(capped)) == calls(lower(before))


def test_scales(run):
    lines, _ = run("scales.py")
    assert [line.split(":")[0] for line in lines] == ["stem", "inner", "outer", "head"]
    assert all(line.endswith("weights up to 127") for line in lines)
