"""A saved file in its plain runtime, with default settings and no calib, as users deploy it.

As a script, it takes the backend, the file, an .npz of inputs, and the .npz to write.
"""

import sys

import numpy as np

SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "tvm": ".so", "relay": ".so"}


def onnxruntime(path, feed):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, feed)


def openvino(path, feed):
    import openvino

    return list(openvino.Core().compile_model(path, "CPU")(list(feed.values())).to_tuple())


def tvm(path, feed):
    import tvm
    from tvm.runtime.vm import VirtualMachine

    main = VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, feed.values()))]


def relay(path, feed):
    import tvm
    from tvm.contrib.graph_executor import GraphModule

    module = GraphModule(tvm.runtime.load_module(path)["default"](tvm.cpu()))
    module.run(**feed)
    return [module.get_output(index).numpy() for index in range(module.get_num_outputs())]


RUNTIMES = {run.__name__: run for run in (onnxruntime, openvino, tvm, relay)}

if __name__ == "__main__":
    backend, path, inputs, outputs = sys.argv[1:]
    # OpenVINO's converter would send a usage event. TVM would spend seconds importing torch.
    sys.modules.update(dict.fromkeys(["calib", "openvino.tools.ovc", "torch"]))
    np.savez(outputs, *RUNTIMES[backend](path, dict(np.load(inputs))))
