"""Small models for tests, written in ONNX's text syntax."""

import re

import numpy as np
import onnx
import onnx.parser
import onnxruntime

NODE_NAME = re.compile(r"(?<=\s)\[(\w+)\] (\w+)")


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype("float32")


def parse(text, opset=17, **weights):
    """A model from `(inputs) => (outputs) { nodes }`. A weight is an array or a shape."""
    # onnx 1.17 cannot parse the `[name]` before a node.
    names = {output: name for name, output in NODE_NAME.findall(text)}
    text = NODE_NAME.sub(r"\2", text)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> test {text}')
    for node in model.graph.node:
        node.name = names.get(node.output[0], "")
    for seed, (name, weight) in enumerate(weights.items(), start=1):
        if isinstance(weight, tuple):
            weight = normal(*weight, seed=seed, scale=np.prod(weight[1:] or 100) ** -0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    return model


def small_resnet(batch="N"):
    return parse(
        f"""(float[{batch}, 3, 12, 12] x) => (float[{batch}, 10] y) {{
            [stem] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            b = Relu(a)
            [pool] c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            [inner] d = Conv<pads = [1, 1, 1, 1]>(c, w2, b2)
            e = Relu(d)
            [outer] f = Conv(e, w3)
            [skip] g = Add(f, c)
            h = Relu(g)
            i = GlobalAveragePool(h)
            j = Flatten(i)
            [head] y = Gemm<transB = 1>(j, w4, b4)
        }}""",
        w1=(8, 3, 3, 3),
        b1=(8,),
        w2=(8, 8, 3, 3),
        b2=(8,),
        w3=(8, 8, 1, 1),
        w4=(10, 8),
        b4=(10,),
    )


def run(model, *inputs):
    """What the model means: ONNX Runtime, with no fusion."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [spec.name for spec in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def sqnr(wanted, got):
    assert wanted.shape == got.shape
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    return 10 * np.log10(np.sum(wanted**2) / max(np.sum((wanted - got) ** 2), 1e-300))
