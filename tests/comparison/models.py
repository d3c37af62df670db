"""Small models whose right answers can be worked out with NumPy."""

import numpy as np
import onnx
from onnx import numpy_helper

import calib.calibration
import calib.comparison

WEIGHTS = np.random.default_rng(0).normal(size=(16, 10)).astype(np.float32)


def graph(signature, body, **constants):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> net {signature} {{ {body} }}'
    )
    for name, value in {"w": WEIGHTS, **constants}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def classifier(batch="N"):
    return graph(f"(float[{batch}, 16] x) => (float[{batch}, 10] y)", "y = MatMul(x, w)")


def features(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=(*shape, 16)).astype(np.float32)


def labels_with_misses(x, second_best=0, worst=0):
    """The float model's own answers, but for some samples its second or its last choice."""
    ranking = np.argsort(-(x @ WEIGHTS), axis=1)
    place = [1] * second_best + [9] * worst + [0] * (len(x) - second_best - worst)
    return ranking[np.arange(len(x)), place]


def calibrate(model, data):
    return calib.calibration.calibrate(model, data, calibrator="min-max", refine="none")


def compare(model, calibration, data, **options):
    quick = {"backends": ["onnxruntime"], "threads": 1, "iterations": 2, "repetitions": 1}
    return calib.comparison.compare(model, calibration, data, **{**quick, **options})
