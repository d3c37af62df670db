"""A pass of your own, at calib's speed: python examples/relax_pass.py model.onnx samples.npy"""

import sys

import numpy as np
import tvm
from tvm import relax
from tvm.relax import dpl

import calib


@relax.transform.function_pass(opt_level=0)
def cap_activations(function, module, context):
    """What would this network lose if every ReLU saturated at 2?"""
    x = dpl.wildcard()
    relu = dpl.is_op("relax.nn.relu")(x)
    return dpl.rewrite_call(relu, lambda _, found: relax.op.clip(found[x], 0.0, 2.0), function)


model, samples = calib.load_model(sys.argv[1]), np.load(sys.argv[2])
calibration, shapes = calib.calibrate(model, samples), {model.inputs[0].name: samples[:1].shape}
before = calib.quantize(model, calibration, "tvm", shapes=shapes).relax_module("before")
for name, module in (("calib's", before), ("capped", cap_activations(before))):
    vm = relax.VirtualMachine(calib.relax.build(module), tvm.cpu())
    x = tvm.runtime.tensor(samples[:1])
    seconds = vm.time_evaluator("main", tvm.cpu(), repeat=5)(x).median
    print(f"{name}: {1000 * seconds:.2f} ms, largest output {vm['main'](x)[0].numpy().max():.4f}")
