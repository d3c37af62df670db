"""Build a quantized model's Relax module before and after calib's passes, and compare the two.

python examples/relax_module.py model.onnx samples.npy
"""

import argparse
from collections import Counter

import numpy as np
import tvm
from tvm import relax

import calib


def calls(module: tvm.IRModule) -> dict[str, int]:
    """How often `main` calls each operator."""
    values = [each.value for block in module["main"].body.blocks for each in block.bindings]
    return dict(Counter(value.op.name for value in values if isinstance(value, relax.Call)))


def run(module: tvm.IRModule, batch: np.ndarray) -> np.ndarray:
    executable = relax.build(module, module.attrs["calib.target"])
    outputs = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(batch))
    return outputs[0].numpy()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="an ONNX model with one input")
parser.add_argument("samples", help="a .npy file with samples along axis 0")
arguments = parser.parse_args()

model, samples = calib.load_model(arguments.model), np.load(arguments.samples)
calibration = calib.calibrate(model, samples)
batch = samples[:1]
quantized = calib.quantize(model, calibration, "tvm", shapes={model.inputs[0].name: batch.shape})

before, after = quantized.relax_module("before"), quantized.relax_module("after")
print("Before:", calls(before))
print("After:", calls(after))

yours = relax.transform.FoldConstant()(before)  # Your own passes go here.
wanted, got = run(after, batch), run(yours, batch)
print(f"Largest difference: {np.abs(got - wanted).max() / np.abs(wanted).max():.3%}")
