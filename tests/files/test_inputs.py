"""No save lands on a file that was read."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import calib
from calib.files import atomic_write, read_text, separate_inputs
from tests.cli.conftest import contents
from tests.files.conftest import SAMPLES, dense


def refused(save, path, message="also an input"):
    folder = Path(path).absolute().parent
    before = contents(folder)
    with pytest.raises(calib.CalibError, match=message):
        save(path)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["m.onnx", "m.bin", "soft", "hard"])
def test_a_model_is_safe_under_any_name_and_from_any_folder(split_model, calibration, name):
    model = calib.load_model("m.onnx")
    Path("soft").symlink_to("m.bin")
    os.link("m.onnx", "hard")
    Path("below").mkdir()
    os.chdir("below")
    for result in (model, calibration, calib.quantize(model, calibration)):
        refused(result.save, f"../{name}")


@pytest.mark.parametrize("is_read_by_calib", [True, False])
def test_openvinos_weights_do_not_replace_the_models(split_model, calibration, is_read_by_calib):
    pytest.importorskip("openvino")
    model = split_model if is_read_by_calib else onnx.load(split_model)
    quantized = calib.quantize(model, calibration, "openvino")
    refused(quantized.save, "m.xml", r"m\.xml with its m\.bin: it")
    for _ in range(2):
        quantized.save("int8.xml")
    assert {path.name for path in Path().iterdir()} == {"int8.bin", "int8.xml", "m.bin", "m.onnx"}


@pytest.mark.parametrize("name", ["x.npy", "y.npy", "images/a.png", "images/labels.txt"])
def test_a_loaders_files_are_safe_before_it_has_run(calibration, name):
    np.save("x.npy", SAMPLES)
    np.save("y.npy", np.arange(8))
    Path("images").mkdir()
    Image.new("RGB", (4, 4)).save("images/a.png")
    Path("images/labels.txt").write_text("a.png 0\n")
    calib.as_loader("x.npy", labels="y.npy")
    calib.image_folder("images")
    refused(calibration.save, name)


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("m.onnx", "an ONNX model"),
        ("m.bin", r"the weights of m\.onnx"),
        ("x.npy", "an array"),
        ("x.npz", "arrays"),
        ("a.jpg", "an image"),
    ],
)
def test_a_calibration_in_a_new_process_spares_its_sources(split_model, calibration, name, held):
    np.save("x.npy", SAMPLES)
    np.savez_compressed("x.npz", x=SAMPLES)
    Image.new("RGB", (4, 4)).save("a.jpg")
    with separate_inputs():
        calibration.save("m.calib")
    refused(calib.Calibration.load("m.calib").save, name, f"it holds {held};")


def test_a_calibration_may_replace_its_own_file_but_a_model_may_not(calibration):
    calibration.save("m.calib")
    Path("copy.calib").write_bytes(Path("m.calib").read_bytes())
    loaded = calib.Calibration.load("copy.calib")
    refused(calib.quantize(dense(), loaded).save, "copy.calib")
    changed = loaded.with_calibrator("mse")
    changed.save("copy.calib")
    assert calib.Calibration.load("copy.calib").method == changed.method != loaded.method


def test_a_result_may_replace_its_own_file_but_its_page_may_not():
    Path("r.json").write_text('{"format": "calib-sweep", "format_version": 1, "trials": []}')
    results = calib.SweepResults.load("r.json")
    refused(results.to_csv, "r.json")
    results.save("r.json")
    assert Path("r.json").read_text().startswith("{\n")


def test_a_cell_may_run_again_but_a_model_never_replaces_its_source():
    for _ in range(2):
        calib.load_model(dense()).save("float.onnx")
        model = calib.load_model("float.onnx")
    refused(model.save, "float.onnx")
    refused(
        calib.quantize(model, calib.calibrate(model, SAMPLES, refine="none")).save, "float.onnx"
    )


def test_an_output_that_the_user_has_edited_is_an_input_like_any_other():
    def save(path):
        with atomic_write(path) as scratch:
            scratch.write_text("calib's")

    save("notes")
    Path("notes").write_text("the user's")
    assert read_text("notes", "list", 1) == "the user's"
    refused(save, "notes")
