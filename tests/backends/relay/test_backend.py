"""Real Relay, in this interpreter or in the one that CALIB_RELAY_PYTHON names."""

import numpy as np
import pytest

import calib
from calib.backends.export import export
from tests.graphs import normal, run, small_resnet, sqnr

pytestmark = pytest.mark.slow

X = normal(4, 3, 12, 12)


@pytest.fixture(scope="module")
def calibration():
    return calib.calibrate(small_resnet(), X, calibrator="min-max", refine="none")


def test_the_module_holds_our_scales(calibration, tmp_path):
    backend, model = calib.backend("relay"), calibration.model_for(small_resnet())
    exported = export(backend, model, calibration, tmp_path, precision="int8", scheme="symmetric")
    wanted = {(calibration.qparams(name, "symmetric").scale, 128) for name in "xcehj"}
    assert set(map(tuple, backend.census(exported.program)["scales"])) == wanted


def test_the_quantize_route(calibration):
    backend = calib.backend("relay", route="quantize")
    quantized = calib.quantize(small_resnet(), calibration, backend)
    with quantized.open(threads=1) as runner:
        [y] = runner([X])
    assert 20 < sqnr(run(small_resnet(), X)[0], y) < 60
    assert quantized.scheme == "symmetric"
    assert quantized.integer_share > 0.99


def test_relay_and_onnx_runtime_stand_in_one_table(calibration):
    report = calib.compare(small_resnet(), calibration, X, backends=["relay", "onnxruntime"])
    rows = {row.precision: row for row in report.rows if row.backend == "relay"}
    assert rows["fp32"].sqnr_db > 80
    assert 28 < rows["int8"].sqnr_db < 60
    assert np.isclose(rows["int8"].integer_share, 1)


def test_a_library_is_saved_for_another_cpu(calibration, tmp_path):
    path = tmp_path / "model.so"
    calib.quantize(small_resnet(), calibration, "relay", target="avx512-vnni").save(path)
    assert path.read_bytes().startswith(b"\x7fELF")


def test_a_model_for_avx_vnni_opens_on_any_cpu_with_avx2(calibration):
    with calib.quantize(small_resnet(), calibration, "relay", target="avx-vnni").open() as runner:
        assert sqnr(run(small_resnet(), X)[0], runner([X])[0]) > 28
