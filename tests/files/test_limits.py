"""Absurd files are refused at once, by a process with little memory and time."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from calib.files import read_text
from tests.files.conftest import dense

CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
import calib.cli

def run(command):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        return calib.cli.main(command.split(), standalone_mode=False), errors.getvalue()

def load(name, path):
    try:
        getattr(calib, name).load(path)
    except calib.CalibError as error:
        return 2, str(error)

cases = sys.argv[1:]  # A class and a file for it to load, or a command.
print(json.dumps({each: load(*each.split()) if each[0].isupper() else run(each) for each in cases}))
"""

SWEEP = 'models = ["m.onnx"]\ncalibration_data = "random"\ndata = "random"\n'
REFUSALS = {
    "calibrate zeros --data random -o out": "too large for a model: the limit is 2,048 MiB",
    "cache show zeros": "too large",
    "sweep zeros": "too large for a sweep file",
    "sweep /dev/zero": "too large for a sweep file",
    "sweep lists.toml": "nests more than 32 levels",
    "sweep tables.toml": "nests more than 32 levels",
    "sweep keys.toml": "nests more than 32 levels",
    "sweep trials.toml": "100,000,000 trials (10,000 samples x 10,000 seeds)",
    "quantize m.onnx --calibration zeros -o out": "not a calibration",
    "quantize m.onnx --calibration deep.calib -o out": "nests more than 32 levels",
    "quantize m.onnx --calibration bomb.calib -o out": "unpacks to",
    "quantize m.onnx --calibration header.calib -o out": "more than it holds",
    "Report zeros": "too large",
    "Report deep.json": "nests more than 32 levels",
    "SweepResults deep.json": "nests more than 32 levels",
}


def write_damaged(path, sound, suffix, content=None, claimed_size=None):
    """A calibration in which the members with this suffix are replaced, or claim another size."""
    with zipfile.ZipFile(sound) as source, zipfile.ZipFile(path, "w") as archive:
        for name in source.namelist():
            is_hit = name.endswith(suffix)
            archive.writestr(name, content if is_hit and content else source.read(name))
            if is_hit and claimed_size:
                archive.getinfo(name).file_size = claimed_size


def write_absurd_files(calibration):
    onnx.save(dense(), "m.onnx")
    with Path("zeros").open("wb") as file:
        file.truncate(4 * 2**30)
    deep = "[" * 5000 + "]" * 5000
    counts = list(range(1, 10_001))
    texts = {
        "deep.json": deep,
        "lists.toml": f"seeds = {deep}",
        "tables.toml": "a = " + "{a = " * 40 + "1" + "}" * 40,
        "keys.toml": "a" + ".a" * 400_000 + " = 1",
        "trials.toml": f"{SWEEP}samples = {counts}\nseeds = {counts}",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    calibration.save("m.calib")
    write_damaged("deep.calib", "m.calib", ".json", deep)
    write_damaged("header.calib", "m.calib", ".npy", header.getvalue())
    write_damaged("bomb.calib", "m.calib", ".json", claimed_size=2**31 - 1)


def test_absurd_files_are_refused_under_a_cap(calibration, monkeypatch):
    write_absurd_files(calibration)
    for pool in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):  # Each thread takes memory.
        monkeypatch.setenv(pool, "1")
    command = [sys.executable, "-c", CAPPED, *REFUSALS]
    endings = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    wrong = {
        case: (status, message)
        for case, (status, message) in endings.items()
        if status != 2 or REFUSALS[case] not in message
    }
    assert not wrong


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_the_same_in_each_usual_encoding(encoding):
    text = 'name = "Modèle réduit"\r\n'
    Path("text").write_bytes(text.encode(encoding))
    assert read_text("text", "list", 1) == text
