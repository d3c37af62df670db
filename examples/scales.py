"""Export scales and zero-points, then round a model's weights with nothing but those files.

python examples/scales.py model.onnx samples.npy
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx

import calib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="an ONNX model with one input")
parser.add_argument("samples", help="a .npy file with samples along axis 0")
arguments = parser.parse_args()

model = calib.load_model(arguments.model)
calibration = calib.calibrate(model, np.load(arguments.samples))
Path("scales.json").write_text(json.dumps(calibration.scales(model, "symmetric"), indent=2))
# Refinement rescales tensors, so the scales fit this model and not the original.
calibration.adjusted(model, rounded=True).save("scales.json.onnx")

# What another tool would do, without calib.
scales = json.loads(Path("scales.json").read_text())
constants = {each.name: each for each in onnx.load("scales.json.onnx").graph.initializer}
for node, layer in scales["weights"].items():
    weights = np.moveaxis(onnx.numpy_helper.to_array(constants[layer["tensor"]]), layer["axis"], -1)
    integers = np.rint(weights / np.float32(layer["scales"])).astype(np.int8)
    step = scales["activations"][layer["input"]]["scale"]
    print(f"{node}: input scale {step:.4g}, weights up to {np.abs(integers).max()}")
