import numpy as np
import pytest
import torch

import calib
from calib.graph.storage import write_onnx
from tests.compatibility.modules import clamped
from tests.graphs import normal, sqnr


class TwoInputs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(20, 8)
        self.dense = torch.nn.Linear(8, 4)

    def forward(self, ids, unused=None, gain=None):
        return {"out": (self.dense(self.embed(ids)) * gain[..., None]).sum(1), "nothing": None}


def small_cnn():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, 4, 3),
        torch.nn.BatchNorm2d(4),
        torch.nn.ReLU(),
        torch.nn.Dropout(),
        torch.nn.Flatten(),
        torch.nn.Linear(64, 3),
    )


def test_a_module_is_calibrated_from_a_generator_and_left_as_it_was():
    module, x = small_cnn(), normal(9, 1, 6, 6)
    module[3].eval()
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}

    batches = ([x[i : i + 1].astype(np.float64)] for i in range(9))
    calibration = calib.calibrate(module, batches, calibrator="min-max")
    quantized = calib.quantize(module, calibration)

    assert [part.training for part in module] == [True, True, True, False, True, True]
    assert all(torch.equal(state[name], tensor) for name, tensor in module.state_dict().items())
    assert calibration.samples == 9
    assert calibration.ranges["input"] == (x.min(), x.max())
    assert quantized.float_ops == {}
    with quantized.open() as run:
        assert sqnr(module.eval()(torch.tensor(x)).detach().numpy(), run([x])[0]) > 30

    module[0].bias.data += 1
    with pytest.raises(calib.CalibrationError, match="have changed"):
        calib.quantize(module, calibration)


def test_dict_batches_bind_to_arguments_by_name_and_lengths_may_vary():
    module, rng = TwoInputs(), np.random.default_rng(0)

    def batch(length):
        return {"gain": normal(2, length), "ids": rng.integers(0, 20, (2, length)), "label": [0, 1]}

    calibration = calib.calibrate(module, [batch(3), batch(7), batch(5)], calibrator="min-max")

    new = batch(4)
    wanted = module(torch.tensor(new["ids"]), gain=torch.tensor(new["gain"]))["out"]
    with calib.quantize(module, calibration).open() as run:
        assert sqnr(wanted.detach().numpy(), run([new["ids"], new["gain"]])[0]) > 25


def test_load_model_takes_examples_and_names():
    model = calib.load_model(small_cnn(), torch.zeros(1, 1, 6, 6), input_names=["image"])
    [spec] = model.inputs
    assert spec.name == "image"
    assert spec.admits((5, 1, 6, 6))
    with pytest.raises(calib.ModelError, match="example_inputs"):
        calib.load_model(small_cnn())


def test_data_that_the_module_cannot_take_is_a_model_error():
    with pytest.raises(calib.ModelError, match=r"cannot export Sequential.*channels"):
        calib.calibrate(small_cnn(), normal(2, 3, 6, 6))


def test_a_module_is_known_by_its_computation_and_not_only_its_weights(tmp_path):
    model = calib.load_model(clamped(0.1), normal(3, 8))
    calib.calibrate(model, normal(16, 8)).save(tmp_path / "module.calib")
    calibration = calib.Calibration.load(tmp_path / "module.calib")

    assert calibration.model_for(clamped(0.1)).fingerprint == model.fingerprint
    write_onnx(model.source, tmp_path / "module.onnx")
    assert calib.load_model(tmp_path / "module.onnx").fingerprint == model.fingerprint
    with pytest.raises(calib.CalibrationError, match="another model"):
        calib.quantize(clamped(6.0), calibration)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_fits_its_calibration_when_scripted_again():
    calibration = calib.calibrate(torch.jit.script(clamped()), normal(4, 8))
    assert calibration.model_for(torch.jit.script(clamped())).fingerprint == calibration.fingerprint
    with pytest.raises(calib.CalibrationError, match="another model"):
        calibration.model_for(torch.jit.script(clamped(0.1)))


def test_a_module_that_branches_on_its_data_is_refused():
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    with pytest.raises(calib.ModelError, match="decides in Python on the values"):
        calib.calibrate(Branching(4, 2), abs(normal(4, 4)))
