"""Files are written so that the parser of TensorRT 8.6 reads them rightly."""

import numpy as np
import onnx
import pytest

import calib
import calib.tensorrt
from calib.backends.tensorrt import TensorRTBackend
from tests.backends.tensorrt import double
from tests.backends.tensorrt.double.layers import as_8_reads
from tests.graphs import normal, parse, run, sqnr

X = normal(2, 3, 7, 8)
# The opset, and the nodes that compute `y` from the layer's result `h`.
CASES = {
    "axes": (18, "m = ReduceMean(h, last)\n y = Sub(h, m)"),
    "log-sum-exp": (18, "y = ReduceLogSumExp<keepdims = 0>(h, last)"),
    "shape": (18, "s = Shape<start = -2>(h)\n t = Concat<axis = 0>(last, s)\n y = Reshape(h, t)"),
    "split": (18, "a, y = Split<axis = 2, num_outputs = 2>(h)"),
    "trilu": (17, "y = Trilu(h)"),
    "resize axes": (18, 'y = Resize<axes = [3, 2], mode = "linear">(h, , , sizes)'),
    "antialias": (18, 'y = Resize<axes = [3, 2], mode = "linear", antialias = 1>(h, , , sizes)'),
    "sampling": (20, 'y = GridSample<mode = "linear">(h, grid)'),
}
CONSTANTS = {"last": np.array([-1]), "sizes": np.array([3, 4]), "grid": normal(2, 4, 4, 2) / 2}


def case(name):
    opset, nodes = CASES[name]
    model = parse(
        f"(float[N, 3, 7, 8] x) => (float y) {{ h = MatMul(x, w)\n {nodes} }}",
        opset,
        w=(8, 8),
        **{key: array for key, array in CONSTANTS.items() if key in nodes},
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.ir_version = 9
    return model, calib.calibrate(model, [X], refine="none")


@pytest.mark.parametrize("name", CASES)
def test_the_saved_file_suits_every_parser(rtx, tmp_path, name):
    model, calibration = case(name)
    calib.quantize(model, calibration, "tensorrt").save(tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    assert saved.opset_import[0].version == 17
    for read in (saved, as_8_reads(saved)):
        assert sqnr(run(model, X)[0], run(read, X)[0]) > 30
    logger = rtx.Logger()
    network = rtx.Builder(logger).create_network()
    assert rtx.OnnxParser(network, logger).parse_from_file(str(tmp_path / "m.onnx"))


@pytest.mark.parametrize("route", ["explicit", "calibrator", "minmax"])
def test_every_route_is_right_on_8(route):
    model, calibration = case("axes")
    backend = TensorRTBackend(route, [X] if route == "minmax" else None)
    with double.installed("8.6.1"), calib.quantize(model, calibration, backend).open() as runner:
        assert sqnr(run(model, X)[0], runner([X])[0]) > 30


def test_a_users_own_file_is_refused_with_the_remedy(tmp_path):
    model, calibration = case("axes")
    path, cache = tmp_path / "adjusted.onnx", tmp_path / "cache"
    calib.tensorrt.write_cache(calibration, cache, model=model, version="10.3.0")
    with double.installed("8.6.1"):
        with pytest.raises(calib.BackendError, match=r"misread the ReduceMean.*write_model"):
            calib.tensorrt.write_cache(calibration, cache, model=model)
        with pytest.raises(calib.BackendError, match=r"misread the ReduceMean.*opset 17"):
            calib.tensorrt.calibrator(model, [X])
        calib.tensorrt.write_model(model, calibration, path)
        assert calib.tensorrt.calibrator(path, calibration).read_calibration_cache()
    assert sqnr(run(model, X)[0], run(as_8_reads(onnx.load(path)), X)[0]) > 100


def test_what_has_no_older_form_is_left_to_newer_versions(no_tensorrt, tmp_path):
    model = parse(
        """(float[N, 8] x) => (float[N, 1] y) {
            h = MatMul(x, w)
            g = Gelu(h)
            y = ReduceMax(g, last)
        }""",
        20,
        w=(8, 8),
        last=np.array([-1]),
    )
    x = normal(4, 8)
    calibration = calib.calibrate(model, x, refine="none")
    calib.quantize(model, calibration, "tensorrt").save(tmp_path / "m.onnx")
    assert sqnr(run(model, x)[0], run(tmp_path / "m.onnx", x)[0]) > 30
    with double.installed("8.6.1"), pytest.raises(calib.BackendError, match="10 or later"):
        calib.quantize(model, calibration, "tensorrt")


def test_a_torch_module_is_right_on_8():
    torch = pytest.importorskip("torch")

    class Centred(torch.nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return (h - h.mean(-1, keepdim=True)).reshape(x.shape[0], -1)

    torch.manual_seed(0)
    module, x = Centred(8, 8), normal(4, 3, 8)
    calibration = calib.calibrate(module, calib.as_loader(x, batch_size=2), refine="none")
    wanted = module(torch.from_numpy(x[:2])).detach().numpy()
    with (
        double.installed("8.6.1"),
        calib.quantize(module, calibration, "tensorrt").open() as runner,
    ):
        assert sqnr(wanted, runner([x[:2]])[0]) > 30
