from dataclasses import replace
from typing import NamedTuple

import pytest

import calib
from calib.calibration import version_1
from calib.graph import torch_export
from calib.graph.model import load_module
from tests.graphs import normal, sqnr

torch = pytest.importorskip("torch")


class Pair(NamedTuple):
    scores: object
    rest: object


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense = torch.nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.dense(x)
        pair = Pair(hidden * 3, hidden + 1)
        # The input and one of the exporter's tensors have two of these names already.
        return {"x": hidden.tanh(), "heads": [hidden / 2], "pair": pair, "linear": -hidden}


def test_outputs_keep_their_names():
    model = calib.load_model(Heads(), normal(2, 8))
    assert [x.name for x in model.outputs] == [
        "x_output",
        "heads.0",
        "pair.scores",
        "pair.rest",
        "linear",
    ]


def test_a_version_1_calibration_keeps_the_names_that_it_knows():
    module, x = Heads(), normal(16, 8)
    inputs = torch_export.signature({"x": x}, {})
    old = load_module(module, inputs, {"x": x}, as_version_1=True)
    assert "x_output" not in [spec.name for spec in old.outputs]
    made = calib.calibrate(old, x)
    stored = replace(made, exported_inputs=(), fingerprint=version_1.fingerprint(old))
    for source in (module, calib.load_model(module, x)):
        assert stored.model_for(source).outputs[0].name == old.outputs[0].name
    with calib.quantize(module, stored).open() as run:
        assert sqnr(module(torch.tensor(x))["x"].detach().numpy(), run([x])[0]) > 30
