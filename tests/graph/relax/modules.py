"""Small Relax modules, and what TVM itself makes of them."""

import numpy as np
import tvm
from tvm import relax

import calib
from calib.graph.session import Session
from tests.graphs import normal

op, nn = relax.op, relax.op.nn


def weights(*shape, seed=1):
    return relax.const(normal(*shape, seed=seed, scale=0.5))


def add_function(builder, name, compute, **shapes):
    """`compute(emit, *inputs)` gives the result. A size that is a string is symbolic."""
    symbols = {}
    inputs = [
        relax.Var(
            key,
            relax.TensorType(
                [
                    symbols.setdefault(size, tvm.tirx.Var(size, "int64"))
                    if isinstance(size, str)
                    else size
                    for size in shape
                ],
                "float32",
            ),
        )
        for key, shape in shapes.items()
    ]
    with builder.function(name, inputs):
        with builder.dataflow():
            result = builder.emit_output(compute(builder.emit, *inputs))
        builder.emit_func_output(result)


def module_of(compute, name="main", **shapes):
    builder = relax.BlockBuilder()
    add_function(builder, name, compute, **shapes)
    return builder.get()


def classifier(batch="n", name="main", pack=lambda scores, features: scores):
    def compute(emit, image):
        stem = emit(nn.conv2d(image, weights(8, 3, 3, 3), padding=1), "stem")
        features = emit(nn.relu(stem + op.reshape(weights(8), (1, 8, 1, 1))), "features")
        pooled = emit(op.mean(features, axis=[2, 3]), "pooled")
        head = emit(op.matmul(pooled, op.permute_dims(weights(5, 8))), "head")
        return pack(emit(op.add(weights(5), head), "scores"), features)

    return module_of(compute, name, image=(batch, 3, 8, 8))


def outputs_of(source, *inputs):
    model = calib.load_model(source)
    with Session(model.onnx, [spec.name for spec in model.outputs]) as session:
        return session(list(inputs))


def call(executable, name, *arrays):
    def unpacked(result):
        return result.numpy() if hasattr(result, "numpy") else tuple(map(unpacked, result))

    machine = relax.VirtualMachine(executable, tvm.cpu())
    return unpacked(machine[name](*(tvm.runtime.tensor(np.array(x)) for x in arrays)))


def compiled(module):
    """With TVM's own pipeline and no optimisation, which is the quickest."""
    return relax.build(module, tvm.target.Target({"kind": "llvm", "opt-level": 0, "jit": "mcjit"}))
