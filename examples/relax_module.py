"""Follow a quantized model's Relax module through calib's passes, and compare the two ends.

python examples/relax_module.py model.onnx samples.npy
"""

import argparse
from collections import Counter

import numpy as np
import tvm
from tvm import relax

import calib


def calls(module: tvm.IRModule) -> dict[str, int]:
    """How often `main` calls each operator, and a function of the module."""
    values = [each.value for block in module["main"].body.blocks for each in block.bindings]
    callees = [value.op for value in values if isinstance(value, relax.Call)]
    return dict(
        Counter(each.name if isinstance(each, tvm.ir.Op) else "function" for each in callees)
    )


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

before = module = quantized.relax_module("before")
print("Before:", calls(before))
for step in calib.relax.pipeline():
    module = step(module)
    print(f"{step.info.name}:", calls(module))

wanted, got = run(before, batch), run(module, batch)
print(f"Largest difference: {np.abs(got - wanted).max() / np.abs(wanted).max():.3%}")
