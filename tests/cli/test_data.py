import numpy as np
import pytest

import calib
from tests.data.sources.stored import save_tree, shard

CALIBRATE = "calibrate model.onnx -o out.calib --calibrator min-max --refine none"


@pytest.fixture
def input_range(cli):
    def run(options):
        result = cli(f"{CALIBRATE} {options}")
        assert result.status == 0, result.err
        return tuple(calib.Calibration.load("out.calib").ranges["x"])

    return run


def test_a_preset_can_be_changed(input_range, folder):
    save_tree(folder / "tree", 2)
    options = "--data tree --preset yolo --letterbox 8 --interpolation nearest --channels BGR"
    assert input_range(options) == pytest.approx((0, 1 / 255))


def test_a_limit_reaches_the_last_class_and_follows_the_seed(input_range, folder):
    save_tree(folder / "tree", 10, 10, 10)
    options = "--data tree --resize 8 --crop 8 --dtype uint8 --limit 3"
    first, second = input_range(options), input_range(f"{options} --seed 1")
    assert first != second
    assert min(first[1], second[1]) >= 20


def test_records_and_folders_of_arrays(input_range, folder):
    (folder / "val.tfrecord").write_bytes(shard([1, 2, 3]))
    assert input_range("--data val.tfrecord --letterbox 8 --dtype uint8") == (0, 2)
    (folder / "arrays").mkdir()
    for value in (-3, 4):
        np.save(f"arrays/{value}.npy", np.full((1, 3, 8, 8), value, np.float32))
    assert input_range("--data arrays") == (-3, 4)


def test_a_corrupt_image_stops_the_run_unless_skipped(cli, folder):
    (folder / "images" / "3.png").write_bytes(b"<html>")
    command = f"{CALIBRATE} --data images --resize none --crop none"
    stopped, skipped = cli(command), cli(f"{command} --skip-corrupt")
    assert (stopped.status, skipped.status) == (2, 0)
    assert "3.png" in stopped.err
    assert "Skipped 1" in skipped.err
    assert "Images are decoded on the CPU" in skipped.err


def test_image_options_are_refused_for_a_folder_of_arrays(cli, folder):
    (folder / "arrays").mkdir()
    np.save("arrays/a.npy", np.zeros((3, 8, 8)))
    assert "--preset: only for" in cli(f"{CALIBRATE} --data arrays --preset clip").err
