import numpy as np
import pytest

import calib

CALIBRATE = "calibrate model.onnx -o new.calib --refine none"
AS_THEY_ARE = "--resize none --crop none --mean 0,0,0 --std 1,1,1"


@pytest.fixture
def input_range(cli):
    def calibrate(options, calibrator="min-max"):
        result = cli(f"{CALIBRATE} --calibrator {calibrator} {options}")
        assert result.status == 0, result.err
        return tuple(calib.Calibration.load("new.calib").ranges["x"])

    return calibrate


def test_the_summary_goes_to_stdout_and_progress_to_stderr(cli):
    result = cli("calibrate model.onnx --data x.npy -o new.calib")
    assert result.status == 0
    assert result.out == f"{calib.Calibration.load('new.calib')}\nWrote new.calib\n"
    assert "Reading data\n" in result.err


def test_it_ends_with_the_measured_sqnr_and_the_work_in_each_format(cli):
    formats = "--format head=w8a8 --formats w8a8 --format head=float"
    *_, last, _ = cli(f"{CALIBRATE} --data x.npy {formats}").out.splitlines()
    calibration = calib.Calibration.load("new.calib")
    assert calibration.plan("model.onnx").formats == {"conv": "w8a8", "head": "float"}
    assert last.endswith(f"SQNR {calibration.sqnr_db:.1f} dB; work: 99.7% w8a8, 0.3% float")


def test_a_higher_floor_is_reached(cli):
    assert cli(f"{CALIBRATE} --data x.npy --floor-db 90").status == 0
    assert calib.Calibration.load("new.calib").sqnr_db >= 90


def test_an_unknown_format_is_refused_with_the_choices(cli):
    result = cli(f"{CALIBRATE} --data x.npy --format w3")
    assert result.status == 2
    assert "'w3'; choose from auto, w8a8" in result.err


def test_quiet_hides_progress_only(cli):
    loud, quiet = (cli(f"{CALIBRATE} --data x.npy {flag}") for flag in ("", "--quiet"))
    assert (quiet.status, quiet.out, quiet.err) == (0, loud.out, "")


@pytest.mark.parametrize(
    "data", ["x.npy", "both.npz --input pictures", "both.npz --input 0", f"images {AS_THEY_ARE}"]
)
def test_every_kind_of_data_gives_the_same_range(input_range, data):
    assert input_range(f"--data {data}") == (0, 1)


def test_limit(input_range):
    first = np.load("x.npy")[:5]
    assert input_range("--data x.npy --limit 5") == pytest.approx((first.min(), first.max()))


def test_batch_size(input_range):
    maxima = np.load("x.npy").reshape(6, -1).max(axis=1)
    _, high = input_range("--data x.npy --batch-size 2", "average-max")
    assert high == pytest.approx(maxima.mean())


def test_a_calibrator_takes_an_argument(input_range):
    assert input_range("--data x.npy", "global:8") == (-8, 8)


def test_images_are_normalised(input_range):
    options = "--data images --resize 8x8 --crop 8 --mean 0.5,0.5,0.5 --std 0.25,0.25,0.25"
    assert input_range(options) == pytest.approx((-2, 2))


def test_random_data_follows_its_seed(input_range):
    first, again, other = (input_range(f"--data random{seed}") for seed in ("", ":0", ":1"))
    assert first == again != other


def test_a_folder_called_random_is_read(input_range, folder):
    (folder / "images").rename("random")
    assert input_range(f"--data random {AS_THEY_ARE}") == (0, 1)


def test_an_earlier_output_inside_the_data_folder_is_replaced(cli, folder):
    (folder / "images" / "new.calib").write_text("old")
    assert cli(f"calibrate model.onnx --data images {AS_THEY_ARE} -o images/new.calib").status == 0
    assert "x" in calib.Calibration.load("images/new.calib").ranges


def test_a_warning_is_one_plain_line_even_when_quiet(cli):
    np.savez("extra.npz", **{"x": np.load("x.npy"), "[red]<b>": np.zeros(12)})
    result = cli(f"{CALIBRATE} --data extra.npz --quiet")
    [line] = result.err.splitlines()
    assert result.status == 0
    assert line.startswith("Warning: ")
    assert "[red]<b>" in line


def test_overrides(input_range):
    assert input_range("--data x.npy --override x=-1,6") == (-1, 6)
    assert input_range("--data x.npy --override '?=min-max'", calibrator="global:4") == (0, 1)
