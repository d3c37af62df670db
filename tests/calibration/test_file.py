"""Whatever keeps a calibration file from being read, the error is calib's own."""

import pytest

import calib
from tests.graphs import normal, small_resnet


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.calib"
    calib.calibrate(small_resnet(), normal(2, 3, 12, 12), refine="none").save(path)
    return path


def test_a_path_through_a_file(saved):
    with pytest.raises(calib.CalibrationError, match=r"cannot read the calibration .* directory"):
        calib.Calibration.load(saved / "inner.calib")


@pytest.mark.parametrize("offset", [6, 8, 10], ids=["version", "encryption", "compression"])
def test_a_damaged_directory_entry(saved, tmp_path, offset):
    content = bytearray(saved.read_bytes())
    content[content.index(b"PK\x01\x02") + offset] ^= 0x41
    (tmp_path / "damaged.calib").write_bytes(content)
    with pytest.raises(calib.CalibrationError, match="cut off or damaged"):
        calib.Calibration.load(tmp_path / "damaged.calib")
