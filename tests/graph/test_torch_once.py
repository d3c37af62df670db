"""An `ExportedProgram` as a model, and exporting neither it nor a module more often than needed."""

import gc
import weakref
from unittest.mock import patch

import pytest
import torch

import calib
from calib.graph.torch_state import state_of
from tests.graphs import normal, sqnr

X = normal(8, 4)
GAIN = 2.0


class Net(torch.nn.Module):
    shift = 1.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense, self.drop = torch.nn.Linear(4, 3), torch.nn.Dropout()
        self.register_buffer("offset", torch.zeros(3), persistent=False)
        self.settings = {"power": 1}

    def forward(self, rows):
        scores = self.drop(self.dense(rows)) + self.offset + self.shift
        return GAIN * scores ** self.settings["power"]


def counting_exports():
    return patch("torch.onnx.export", wraps=torch.onnx.export)


def test_a_module_is_exported_once_until_it_changes_and_is_not_kept_alive():
    module = Net()
    with counting_exports() as export:
        calibration = calib.calibrate(module, X)
        calib.quantize(module.eval(), calibration)
        assert calibration.model_for(module).module is module
        assert export.call_count == 1

        module.dense.weight.data[0, 0] += 1
        with pytest.raises(calib.CalibrationError, match="have changed"):
            calib.quantize(module, calibration)
        export.reset_mock()  # It holds its arguments.

    dead = weakref.ref(module)
    del module, export
    gc.collect()
    assert dead() is None


@pytest.mark.parametrize(
    "change",
    [
        lambda module, patches: module.dense.bias.data.add_(1),
        lambda module, patches: module.offset.numpy().fill(1),
        lambda module, patches: setattr(module, "drop", torch.nn.ReLU()),
        lambda module, patches: module.settings.update(power=2),
        lambda module, patches: module.dense.register_forward_hook(lambda *call: -call[-1]),
        lambda module, patches: patches.setattr(Net, "shift", 3.0),
        lambda module, patches: patches.setattr(Net, "forward", lambda self, rows: rows),
        lambda module, patches: patches.setitem(globals(), "GAIN", 3.0),
    ],
)
def test_whatever_an_export_reads_counts_as_a_change(change, monkeypatch):
    module = Net()
    before = state_of(module)
    module(torch.tensor(X))
    assert state_of(module) == before

    change(module, monkeypatch)

    assert state_of(module) != before


def exported(module):
    free = {"rows": {0: torch.export.Dim("batch")}}
    return torch.export.export(module, (torch.tensor(X),), dynamic_shapes=free)


def test_a_program_keeps_its_names_and_free_axes():
    module = Net().eval()
    program = exported(module)
    code = str(program)
    with counting_exports() as export:
        calibration = calib.calibrate(program, [{"rows": X}])
        quantized = calib.quantize(program, calibration)

    assert (export.call_count, str(program)) == (1, code)
    with quantized.open() as run:
        assert sqnr(module(torch.tensor(X[:3])).detach().numpy(), *run({"rows": X[:3]})) > 30
    before = state_of(program)
    module.dense.bias.data.add_(1)
    assert state_of(program) != before


def test_a_program_in_training_mode_is_refused():
    with pytest.raises(calib.ModelError, match=r"training mode .*dropout"):
        calib.calibrate(exported(Net()), X)
