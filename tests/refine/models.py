"""Small models with the faults that refinement is for, and data for them."""

import numpy as np
import onnx_ir as ir

import calib
from calib.calibration.graphs import quantized_graph
from tests.graphs import normal, parse, run, sqnr


def uneven(channels, *ones):
    """A factor for each channel, with two far above the rest."""
    return np.float32([30, 20] + [1] * (channels - 2)).reshape(-1, *ones)


def uneven_resnet():
    loud = uneven(8, 1, 1, 1)
    quiet = 1 / loud.reshape(1, 8, 1, 1)
    return parse(
        """(float[N, 3, 8, 8] x) => (float[N, 5] y) {
            [stem] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            [inner] d = Conv<pads = [1, 1, 1, 1], group = 8>(c, w2)
            e = LeakyRelu(d)
            [outer] f = Conv(e, w3)
            g = Add(f, c)
            h = Relu(g)
            i = GlobalAveragePool(h)
            j = Flatten(i)
            [head] y = Gemm(j, w4)
        }""",
        w1=normal(8, 3, 3, 3) * loud,
        b1=(8,),
        w2=normal(8, 1, 3, 3, scale=0.3),
        w3=normal(8, 8, 1, 1, scale=0.3) * loud * quiet,
        w4=normal(8, 5) / uneven(8, 1),
    )


def uneven_transformer():
    """The first norm feeds only layers; the second feeds the residual stream too."""
    return parse(
        """(float[N, T, 32] x) => (float[N, T, 32] y) {
            first = LayerNormalization(x, gamma, beta)
            [left] a = MatMul(first, w1)
            [right] b = MatMul(first, w2)
            sum = Add(a, b)
            second = LayerNormalization(sum, gamma, beta)
            [last] c = MatMul(second, w3)
            biased = Add(c, bias)
            tamed = Tanh(second)
            y = Add(biased, tamed)
        }""",
        gamma=uneven(32),
        beta=(32,),
        bias=(32,),
        **{f"w{n}": normal(32, 32, seed=n) / uneven(32, 1) for n in (1, 2, 3)},
    )


def mobile_block():
    """A frozen BatchNorm and ReLU6, then depthwise, SiLU, squeeze-and-excite and a projection."""
    return parse(
        """(float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) {
            [expand] a = Conv(x, w1)
            scaled = Mul(a, factor)
            shifted = Add(scaled, offset)
            b = Clip(shifted, zero, six)
            [depthwise] c = Conv<pads = [1, 1, 1, 1], group = 8>(b, w2)
            sigmoid = Sigmoid(c)
            d = Mul(c, sigmoid)
            mean = ReduceMean<axes = [2, 3]>(d)
            [excite] e = Conv(mean, w3)
            gate = Sigmoid(e)
            gated = Mul(d, gate)
            [project] y = Conv(gated, w4)
        }""",
        w1=(8, 3, 1, 1),
        factor=uneven(8, 1, 1) / 10,
        offset=normal(8, 1, 1, scale=0.02),
        zero=np.float32(0),
        six=np.float32(6),
        w2=normal(8, 1, 3, 3),
        w3=normal(8, 8, 1, 1, scale=0.01),
        w4=normal(4, 8, 1, 1) / uneven(8, 1, 1),
    )


def written(model, calibration, backend="tvm", formats="w8a8"):
    """The Q/DQ model for a backend's plan, which any runtime can run."""
    loaded = calib.load_model(model)
    plan = calibration.plan(loaded, backend).with_formats(formats)
    return ir.to_proto(quantized_graph(calibration, loaded, plan))


def operators(model):
    return [node.op_type for node in model.graph.node]


def correlated(*shape, seed=0):
    """Data whose channels, on the last axis, move together about a mean far from zero."""
    common = normal(*shape[:-1], 4, seed=seed) @ normal(4, shape[-1])
    return 3 + common + normal(*shape, seed=seed + 1, scale=0.1)


def int8_sqnr(model, calibration, x, backend="onnxruntime"):
    with calib.quantize(model, calibration, backend).open() as quantized:
        return sqnr(run(model, x)[0], quantized([x])[0])


def adjusted_output(model, calibration, x, tmp_path, **options):
    calibration.adjusted(model, **options).save(tmp_path / "adjusted.onnx")
    return run(tmp_path / "adjusted.onnx", x)[0]
