"""Quantizing a small model for a backend, and holding what users deploy against float."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import calib
from calib.backends.openvino import import_openvino
from tests.backends import plain
from tests.graphs import parse, run, sqnr


def saved_run(quantized, backend, *inputs, fresh_process=False):
    """The outputs of the saved file in its plain runtime. TensorRT's double has no such thing."""
    backend = calib.backend(backend)
    if backend.name not in plain.RUNTIMES:
        with quantized.open() as runner:
            return runner(list(inputs))
    feed = {spec.name: x for spec, x in zip(quantized._program.inputs, inputs, strict=True)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model" + plain.SUFFIXES[backend.name])
        quantized.save(path)
        if not (fresh_process or backend.interpreter()):
            if backend.name == "openvino":
                import_openvino()  # Without its telemetry.
            return plain.RUNTIMES[backend.name](str(path), feed)
        files = Path(folder, "inputs.npz"), Path(folder, "outputs.npz")
        np.savez(files[0], **feed)
        # Isolated, since the folder of the script has packages named as the runtimes are.
        python = backend.interpreter() or sys.executable
        subprocess.run([python, "-I", plain.__file__, backend.name, path, *files], check=True)
        with np.load(files[1]) as outputs:
            return list(outputs.values())


def quantized_run(backend, model, *inputs, scheme=None, calibrator="min-max", **options):
    calibration = calib.calibrate(model, [list(inputs)], calibrator=calibrator, **options)
    assert not calibration.findings.noise, "finer formats would hide a fault of w8a8"
    quantized = calib.quantize(model, calibration, backend=backend, scheme=scheme)
    return quantized, saved_run(quantized, backend, *inputs)


def assert_close(backend, model, *inputs, decibels=28, **options):
    quantized, outputs = quantized_run(backend, model, *inputs, **options)
    for wanted, got in zip(run(model, *inputs), outputs, strict=True):
        assert got.dtype == wanted.dtype
        assert sqnr(wanted, got) > decibels
    return quantized


def one_layer(op, x, w, attributes=""):
    free = ", ".join("?" * len(x))
    text = f"(float{list(x)} x) => (float[{free}] y) {{ [layer] y = {op}{attributes}(x, w) }}"
    return parse(text, w=w)
