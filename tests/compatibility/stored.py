"""Store a sample of each format's current version: python -m tests.compatibility.stored

A sample stands for users' files. Once it is released it never changes, so none is overwritten.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import calib
from calib.calibration import file as calibration_file
from calib.comparison import report as report_file
from calib.sweeps import results as sweep_file
from tests.backends.process.faulty import Faulty
from tests.graphs import normal, parse, run

FOLDER = Path(__file__).with_name("files")
VERSIONS = {
    "calibration": calibration_file.VERSION,
    "report": report_file.FORMAT_VERSION,
    "sweep": sweep_file.FORMAT_VERSION,
}
LOUD = np.float32([30, 20] + [1] * 30)
DATA = normal(32, 32)


def network():
    """It needs every kind of adjustment: it has loud channels, and `second` also feeds a Tanh."""
    return parse(
        """(float[N, 32] x) => (float[N, 4] y) {
            first = LayerNormalization(x, gamma, beta)
            [inner] a = MatMul(first, w1)
            second = LayerNormalization(a, gamma, beta)
            [outer] b = Gemm(second, w2, beta)
            tamed = Tanh(second)
            sum = Add(b, tamed)
            [head] y = Gemm(sum, w3)
        }""",
        gamma=LOUD,
        beta=(32,),
        w1=normal(32, 32, seed=1) / LOUD[:, None],
        w2=normal(32, 32, seed=2) / LOUD[:, None],
        w3=(32, 4),
    )


def int8_output(model, calibration, x, scratch):
    """With no fused kernels, which differ between CPUs."""
    calib.quantize(model, calibration, "onnxruntime", target="avx2").save(scratch)
    return run(scratch, x)[0]


def store_calibration(folder):
    model, x = folder / "model.onnx", normal(8, 32, seed=3)
    onnx.save(network(), model)
    options = {"refine": "best", "exclude": ["head"], "overrides": {"x": (-4, 5)}}
    calibration = calib.calibrate(model, DATA, **options)
    calibration = replace(calibration, exclusion_reasons={"head": "it is the most sensitive"})
    calibration.save(folder / "model.calib")
    expected = {
        "ranges": dict(calibration.ranges),
        "min_max_ranges": dict(calibration.with_calibrator("min-max").ranges),
        "x": x.tolist(),
        "y": int8_output(model, calibration, x, folder / "int8.onnx").tolist(),
    }
    (folder / "int8.onnx").unlink()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


def labelled():
    return calib.as_loader(DATA, labels=run(network(), DATA)[0].argmax(axis=1))


def store_report(folder):
    calibration = calib.calibrate(network(), DATA, exclude=["head"])
    backends = ["onnxruntime", Faulty("complain", when="open", label="faulty")]
    options = {"backends": backends, "max_drop": 0.1, "layer_samples": 8}
    report = calib.compare(network(), calibration, labelled(), **options)
    replace(report, setup=replace(report.setup, host="host")).save(folder / "report.json")


def store_sweep(folder):
    results = calib.sweep(network(), DATA, labelled(), calibrators=["min-max", "mse"], samples=16)
    anonymous = [record | {"host": "host", "worker": "worker"} for record in results]
    calib.SweepResults(anonymous).save(folder / "sweep.json")


if __name__ == "__main__":
    stores = {"calibration": store_calibration, "report": store_report, "sweep": store_sweep}
    for kind, version in VERSIONS.items():
        if not (folder := FOLDER / f"{kind}-{version}").exists():
            folder.mkdir(parents=True)
            stores[kind](folder)
