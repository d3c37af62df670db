import csv
import json

import click
import numpy as np
import pytest

import calib
from calib.cli.compare import evaluation_options
from calib.cli.data import reading_options
from calib.cli.sweep_file import read_sweep
from calib.cli.sweep_keys import DATA_KEYS
from tests.cli.conftest import contents

SWEEP = """
calibration_data = "x.npy"
data = "x.npy"
labels = "y.npy"
calibrators = ["min-max", "percentile:99.9"]
refinements = "none"
timed = false
"""
ONE_MODEL = SWEEP + 'models = ["model.onnx"]\n'
ON_IMAGES = 'models = ["model.onnx"]\ncalibration_data = "images"\ndata = "images"\n'


def test_a_file_gives_a_table_files_and_a_store(cli, folder, monkeypatch):
    (folder / "s.toml").write_text(ONE_MODEL)
    monkeypatch.chdir(folder / "images")  # Paths are relative to the file.
    first = cli("sweep ../s.toml --csv r.csv --json r.json")
    assert first.status == 0, first.err
    assert "percentile:99.9" in first.out
    with (folder / "images/r.csv").open(newline="") as file:
        assert [row["accuracy"] for row in csv.DictReader(file)] == ["1.0", "1.0"]
    assert len(json.loads((folder / "images/r.json").read_text())["trials"]) == 2
    stored = {path: path.stat().st_mtime_ns for path in (folder / "s.trials").iterdir()}
    assert cli("sweep ../s.toml").out == first.out
    assert {path: path.stat().st_mtime_ns for path in stored} == stored


def test_formats_come_from_the_file_or_the_command(cli, folder):
    axis = 'formats = ["w8a8", {"*" = "w8a8", head = "float"}]\nmin_sqnr_db = 20\n'
    (folder / "s.toml").write_text(ONE_MODEL.replace(', "percentile:99.9"', "") + axis)

    def trials(options):
        result = cli(f"sweep s.toml --csv r.csv {options}")
        assert result.status == 0, result.err
        with (folder / "r.csv").open(newline="") as file:
            rows = csv.DictReader(file)
            return [(x["formats"], x["min_sqnr_db"], float(x["integer_share"]) == 1) for x in rows]

    mixed = '{"*": "w8a8", "head": "float"}'
    assert trials("") == [("w8a8", "20.0", True), (mixed, "20.0", False)]
    assert trials("--formats w8a8,head=float --floor-db 9") == [(mixed, "9.0", False)]


def test_a_model_may_have_its_own_data_and_preprocessing(folder):
    own = """
    samples = [4, "all"]
    backends = ["onnxruntime", {name = "tvm", int8_attention = true, label = "all INT8"}]
    [[models]]
    path = "model.onnx"
    [[models]]
    path = "model.onnx"
    name = "on images"
    calibration-data = "images"
    data = 'images'
    labels = "labels.txt"
    resize = "none"
    crop = [8, 8]
    mean = [0, 0, 0]
    std = [1, 1, 1]
    upright = false
    limit = 6
    """
    (folder / "s.toml").write_text(SWEEP + own)
    arguments = read_sweep(folder / "s.toml")
    assert arguments["samples"] == [4, None]
    assert arguments["backends"][1].options == {"label": "all INT8", "int8_attention": True}
    (_, _, arrays), (_, pool, images) = arguments["models"].values()
    assert (arrays.num_samples, pool.num_samples, images.num_samples) == (12, 12, 6)
    assert max(batch[0].max() for batch in pool) == 1


@pytest.mark.parametrize(
    "keys",
    [
        "resize = 6\ncrop = [4, 6]\nmean = [0.5, 0.25, 0]\nstd = [1, 1, 2]",
        "resize = '6'\ncrop = '4x6'\nmean = '0.5,0.25,0'\nstd = '1,1,2'\nskip-corrupt = false",
    ],
)
def test_image_keys_read_what_the_api_reads(folder, keys):
    (folder / "s.toml").write_text(ON_IMAGES + keys)
    [(_, pool, _)] = read_sweep(folder / "s.toml")["models"].values()
    steps = calib.Preprocess(6, (4, 6), mean=(0.5, 0.25, 0), std=(1, 1, 2))
    np.testing.assert_equal(list(pool), list(calib.image_folder("images", preprocess=steps)))


def test_every_option_for_reading_data_is_a_key():
    command = click.command()(evaluation_options(reading_options(lambda **options: None)))
    names = {option.opts[0][2:].replace("-", "_") for option in command.params}
    assert names - DATA_KEYS.keys() == {"seed"}  # It would be mistaken for `seeds`.


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(folder, encoding):
    text = SWEEP + "models = ['.\\model.onnx']\n"
    (folder / "s.toml").write_text(text, encoding=encoding, newline="\r\n")
    assert list(read_sweep(folder / "s.toml")["models"]) == ["model.onnx"]


def test_a_name_with_accents_is_found_however_it_is_stored(folder):
    (folder / "model.onnx").rename("mod\u00e8le.onnx")
    for written, encoding in (("mode\u0300le.onnx", "utf-8"), ("mod\u00e8le.onnx", "cp1252")):
        (folder / "s.toml").write_text(f"{SWEEP}models = ['{written}']", encoding=encoding)
        assert list(read_sweep(folder / "s.toml")["models"]) == ["mod\u00e8le.onnx"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SWEEP, "there are no models"),
        (ONE_MODEL + "seed = 1", "unknown key 'seed'; the nearest are 'seeds'"),
        (ONE_MODEL + "samples = [8.5]", "samples takes a whole number, not 8.5"),
        (ONE_MODEL + "threads = true", "threads takes a whole number"),
        (ONE_MODEL + "layout = 'CHW'", "layout: 'CHW' is not one of"),
        (ONE_MODEL + "mean = [0.5]", "s.toml: mean: only for a folder of images"),
        (ONE_MODEL + "calibration_limit = 0", "calibration_limit must be"),
        (ON_IMAGES + "crop = [8, 8, 8]", "`crop` must be"),
        (ON_IMAGES + "crop = []", "`crop` must be"),
        (ON_IMAGES + "crop = 'big'", "crop: expected whole numbers joined by x"),
        (ON_IMAGES + "fill = 300", "`fill` must be"),
        (ON_IMAGES + "mean = [true]", "mean takes a number, not True"),
        (ONE_MODEL + "metric = 'no.such:thing'", "metric: cannot import"),
        (ONE_MODEL + "samples = [8", "not valid TOML"),
        (ONE_MODEL + "seeds =\xa01", "The line is 'seeds =\\xa01'"),
        (ONE_MODEL + "timeout = '1.5'", "timeout takes a number"),
        (SWEEP + "models = ['~nobody-at-all/m.onnx']", "cannot read the model"),
        (SWEEP + "[[models]]\npath = 'model.onnx'\nseeds = [1]", "goes above any [[models]]"),
        (SWEEP + "models = ['model.onnx', 'model.onnx']", "give one a name"),
        ("models = ['model.onnx']\ndata = 'x.npy'", "calibration_data: it is missing"),
    ],
)
def test_a_bad_file_is_explained(cli, folder, text, message):
    (folder / "s.toml").write_text(text)
    result = cli("sweep s.toml")
    assert (result.status, message in result.err) == (2, True), result.err


def test_results_never_replace_an_input(cli, folder):
    (folder / "s.toml").write_text(ONE_MODEL)
    before = contents(folder)
    for name in ("s.toml", "model.onnx", "y.npy"):
        assert "also an input" in cli(f"sweep s.toml --csv {name}").err
    assert contents(folder) == before
