"""Every backend's save, where the kernel lets no file grow."""

import pytest

import calib
from tests.files.conftest import SAMPLES, dense
from tests.files.test_failures import room_for


def test_a_full_disk_is_an_error_that_names_the_file(backend, tmp_path):
    calibration = calib.calibrate(dense(), SAMPLES, calibrator="min-max", refine="none")
    quantized = calib.quantize(dense(), calibration, backend)
    path = tmp_path / "earlier.xml"  # The one suffix that every backend takes.
    path.write_text("earlier")
    with pytest.raises(calib.CalibError, match=r"cannot write .*earlier\.xml"), room_for(1000):
        quantized.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
