"""Small Relay modules, and ways to look into them."""

import numpy as np
import tvm
from tvm import relay

from calib.backends.relay.compiler import executor
from calib.backends.relay.expressions import op_name
from calib.backends.relay.module import expressions

SHAPE = (2, 4, 6, 6)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def images(count, seed=1):
    return noise(count, *SHAPE[1:], seed=seed)


class Builder:
    """Builds layers whose weights are parameters, as Relay's frontends do."""

    def __init__(self):
        self.params = {}

    def param(self, value):
        name = f"p{len(self.params)}"
        self.params[name] = tvm.nd.array(value.astype(np.float32))
        return relay.var(name, shape=value.shape)

    def weight(self, *shape):
        return self.param(noise(*shape, seed=100 + len(self.params)) / np.prod(shape[1:]) ** 0.5)

    def conv(self, x, channels=4):
        return relay.nn.conv2d(x, self.weight(4, channels, 3, 3), padding=1, kernel_size=3)

    def finish(self, output):
        return tvm.IRModule.from_expr(output), self.params


def plain():
    net = Builder()
    return net.finish(net.conv(relay.nn.relu(net.conv(relay.var("x", shape=SHAPE)))))


def two_inputs():
    """Its inputs are not in alphabetical order, and need very different scales."""
    net = Builder()
    small, large = relay.var("small", shape=SHAPE), relay.var("large", shape=SHAPE)
    return net.finish(net.conv(net.conv(small) + net.conv(large) * relay.const(0.01)))


def awkward():
    """Batch normalisation, a residual, squeeze-and-excite, a wide concatenation and a split."""
    net = Builder()
    x = net.conv(relay.var("x", shape=SHAPE))
    gamma, beta, mean, variance = (net.param(np.linspace(1, 2, 4) * k) for k in (9, 1, 0.1, 1))
    x = relay.nn.relu(relay.nn.batch_norm(x, gamma, beta, mean, variance)[0])
    x = x + net.conv(x)
    x = x * relay.sigmoid(net.conv(relay.nn.global_avg_pool2d(x)))
    x = net.conv(relay.split(relay.concatenate([x, net.conv(x), x], 1), 2, 1)[1], channels=6)
    return net.finish(relay.nn.dense(relay.nn.batch_flatten(x), net.weight(5, 144)))


def run(module, params=None, **inputs):
    graph = executor(module, params or {}, None)
    graph.run(**inputs)
    return graph.get_output(0).numpy()


def sqnr_db(got, wanted):
    return 10 * np.log10(np.square(wanted).sum() / np.square(got - wanted).sum())


def layer_types(module):
    """The type in which each layer sums its products."""
    return [layer.checked_type.dtype for layer in expressions.layers(module["main"])]


def input_scales(module):
    """The step to which each integer layer's input is rounded, read from the realized module."""
    scales = []
    for layer in expressions.layers(module["main"]):
        step = layer.args[0]
        while op_name(step) != "multiply":
            step = step.args[0]
        scales.append(1 / step.args[1].data.numpy().item())
    return scales
