"""Inputs with default values, sizes that stand for a free axis, and outputs that are no tensors."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import calib
from tests.graphs import normal, parse, run, sqnr

GAINED = parse(
    """(float[N, 8] x, float[8] gain, float[8, 4] w) => (float[N, 4] y) {
        a = Mul(x, gain)
        y = MatMul(a, w)
    }""",
    gain=np.ones(8, np.float32),
    w=(8, 4),
)
BATCH = {"x": normal(32, 8), "gain": normal(8, scale=3)}


@pytest.mark.filterwarnings("error")
def test_a_default_that_the_data_names_stays_an_input(tmp_path):
    calib.calibrate(GAINED, iter([BATCH])).save(tmp_path / "model.calib")
    calibration = calib.Calibration.load(tmp_path / "model.calib")
    quantized = calib.quantize(calib.load_model(GAINED), calibration)
    quantized.save(tmp_path / "int8.onnx")

    wanted = run(GAINED, BATCH["x"] * BATCH["gain"])[0]
    assert quantized.integer_share == 1
    assert sqnr(wanted, run(tmp_path / "int8.onnx", *BATCH.values())[0]) > 30
    original = ir.to_proto(calibration.model_for(GAINED).original())
    np.testing.assert_allclose(run(original, *BATCH.values())[0], wanted, rtol=1e-5)


def test_a_default_that_only_the_evaluation_data_names_is_an_error():
    with pytest.raises(calib.DataError, match="'gain' is fixed at its default"):
        calib.sweep(GAINED, BATCH["x"], [BATCH])
    with (
        calib.quantize(GAINED, calib.calibrate(GAINED, BATCH["x"])).open() as runner,
        pytest.raises(calib.DataError, match="'gain' is fixed at its default"),
    ):
        runner(BATCH)


def test_a_size_of_zero_is_a_free_axis():
    source = parse("(float[0, 8] x) => (float[0, 4] y) { y = MatMul(x, w) }", w=(8, 4))
    x = normal(5, 8)
    with calib.quantize(source, calib.calibrate(source, x)).open() as runner:
        wanted = run(ir.to_proto(calib.load_model(source).original()), x)[0]
        assert sqnr(wanted, runner([x])[0]) > 30


def test_a_zip_map_output_is_said_to_be_no_tensor():
    source = parse("(float[N, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap(x) }")
    source.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    with pytest.raises(calib.ModelError, match=r"output 'y' .* is not a tensor"):
        calib.load_model(source)
