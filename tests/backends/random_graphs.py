"""Small random networks. A seed gives the same one every time."""

import random

import numpy as np

from tests.graphs import normal, parse, run


class RandomGraph:
    """Grows one step at a time from its tip, and can reach back to any earlier tensor."""

    opset = 17

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.weights = [], {}
        self.sample = channels, *extents = self.draw_sample()
        self.declared = ["N", channels, *(self.pick("?", size) for size in extents)]
        self.shapes, self.tip = {"x": (2, *self.sample)}, "x"
        self.outputs = self.grow()

    def draw_sample(self):
        extents = [self.random.randint(3, 13) for _ in range(self.pick(0, 1, 1, 2, 2, 2, 2))]
        return (self.pick(1, 3, 4, 7, 16, 33), *extents)

    def grow(self):
        """Add the nodes, and name the outputs."""
        layer(self)
        for _ in range(self.random.randint(2, 7)):
            self.pick(*STEPS)(self)
        extra = self.pick(*list(self.shapes)[1:])
        layer(self)
        return [self.tip, extra][: self.pick(1, 2)]

    def __str__(self):
        return "\n".join(
            [f"x: {self.sample} as {self.declared}", *self.lines, f"outputs: {self.outputs}"]
        )

    @property
    def shape(self):
        return self.shapes[self.tip]

    @property
    def spatial_axes(self):
        return len(self.shape) - 2

    def pick(self, *options):
        return self.random.choice(options)

    def each_axis(self, *options):
        return [self.pick(*options) for _ in range(self.spatial_axes)]

    def weight(self, *shape, scale=0.3):
        return normal(*shape, seed=self.random.getrandbits(32), scale=scale)

    def add(self, operator, *inputs, **attributes):
        """Append a node, which becomes the tip. Inputs that are not names become constants."""
        listed = ", ".join(f"{key} = {value!r}" for key, value in attributes.items())
        operator += f"<{listed}>".replace("'", '"') if listed else ""
        self.tip = f"t{len(self.lines)}"
        self.lines.append(f"{self.tip} = {operator}({', '.join(map(self._name, inputs))})")
        [probe] = run(self.model([self.tip]), normal(*self.shapes["x"]))
        self.shapes[self.tip], self.probe = probe.shape, probe
        return self.tip

    def model(self, outputs=None):
        results = ", ".join(f"float[] {name}" for name in outputs or self.outputs)
        shape, nodes = ", ".join(map(str, self.declared)), "\n".join(self.lines)
        return parse(f"(float[{shape}] x) => ({results}) {{ {nodes} }}", self.opset, **self.weights)

    def _name(self, item):
        if isinstance(item, str):
            return item
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(item, np.float32 if isinstance(item, float) else None)
        return name


def layer(g):
    (convolution if g.spatial_axes and g.pick(1, 1, 1, 0) else dense)(g)


def convolution(g):
    channels = g.shape[1]
    group = g.pick(1, 1, *(each for each in (2, 3, channels) if channels % each == 0))
    outputs = g.pick(channels, group * g.pick(*((1, 2) if group > 3 else (2, 5, 8, 17))))
    kernel = [min(size, g.pick(1, 2, 3, 3, 5)) for size in g.shape[2:]]
    options = {"group": group, "strides": g.each_axis(1, 1, 1, 2, 3)}
    if g.pick(1, 0, 0):
        options["auto_pad"] = g.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        options["pads"] = [g.pick(0, size // 2) for size in kernel * 2]
        roomy = all(2 * k - 1 <= size for k, size in zip(kernel, g.shape[2:], strict=True))
        options["dilations"] = g.each_axis(1, 1, 1 + roomy)
    shape = (channels // group, *kernel)
    weights = g.weight(outputs, *shape, scale=np.prod(shape) ** -0.5)
    g.add("Conv", g.tip, weights, *g.pick([], [g.weight(outputs)]), **options)


def deconvolution(g):
    if g.spatial_axes and max(g.shape[2:]) < 9:
        weights = g.weight(g.shape[1], 4, *g.each_axis(2, 3), scale=g.shape[1] ** -0.5)
        g.add("ConvTranspose", g.tip, weights, g.weight(4), strides=g.each_axis(1, 2))


def dense(g):
    outputs = g.pick(3, 8, 19)
    weights = g.weight(g.shape[-1], outputs, scale=g.shape[-1] ** -0.5)
    if not g.spatial_axes and g.pick(0, 1):
        bias = g.weight(*g.pick([outputs], [1, outputs], [1]))
        g.add("Gemm", g.tip, weights.T, bias, transB=1, alpha=g.pick(1.0, 0.5), beta=2.0)
    else:
        g.add("MatMul", g.tip, weights)
        if g.pick(0, 1):
            g.add("Add", g.weight(outputs), g.tip)


def activation(g):
    name = g.pick("Relu", "Relu", "Clip", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "Erf", "Elu")
    g.add(name, g.tip, *(g.pick([0.0, 6.0], [-1.0, 1.5]) if name == "Clip" else []))


def normalisation(g):
    name = g.pick("BatchNormalization", "LayerNormalization", "InstanceNormalization", "LRN")
    size = g.shape[-1 if name == "LayerNormalization" else 1]
    scale, shift = 1 + g.weight(size, scale=0.1), g.weight(size)
    if name == "BatchNormalization":
        g.add(name, g.tip, scale, shift, g.weight(size), scale**2)
    elif name != "LRN" and g.spatial_axes:
        g.add(name, g.tip, scale, shift, epsilon=0.1)  # A flat row would magnify any rounding.
    elif g.spatial_axes == 2:
        g.add(name, g.tip, size=3, alpha=0.5)


def pooling(g):
    if not g.spatial_axes:
        return
    name = g.pick("MaxPool", "AveragePool")
    kernel = [min(size, g.pick(2, 3)) for size in g.shape[2:]]
    options = {"kernel_shape": kernel, "strides": [g.pick(1, min(size, 2)) for size in kernel]}
    if g.pick(1, 0, 0):
        options["auto_pad"] = g.pick("SAME_UPPER", "SAME_LOWER")
    else:
        options |= {"pads": [g.pick(0, size // 3) for size in kernel * 2]}
        options |= {"ceil_mode": g.pick(0, 1)}
    if name == "AveragePool":
        options["count_include_pad"] = g.pick(0, 1)
    g.add(name, g.tip, **options)


def reduction(g):
    if g.spatial_axes and g.pick(0, 1):
        g.add(g.pick("GlobalAveragePool", "GlobalMaxPool"), g.tip)
    elif g.spatial_axes:
        g.add(g.pick("ReduceMean", "ReduceMax"), g.tip, axes=[g.pick(2, -1)], keepdims=g.pick(0, 1))


def join(g):
    other = g.pick(*(name for name, shape in g.shapes.items() if shape == g.shape))
    if g.pick(0, 1, 1):
        g.add(g.pick("Add", "Add", "Max"), *g.random.sample([g.tip, other], 2))
    else:
        g.add("Concat", g.tip, other, axis=g.pick(1, -1))


def gate(g):
    x = g.tip
    pooled = g.add("GlobalAveragePool", x) if g.spatial_axes else x
    g.add(g.pick("Mul", "Add"), x, g.add("Sigmoid", pooled))


def attention(g):
    if g.spatial_axes:
        x, axes = g.tip, list(range(len(g.shape)))
        scores = g.add("MatMul", x, g.add("Transpose", x, perm=[*axes[:-2], *axes[:-3:-1]]))
        scaled = g.add("Div", scores, float(g.shapes[x][-1]))
        g.add("MatMul", g.add("Softmax", scaled), x)


def rearrangement(g):
    rank = len(g.shape)
    match g.pick("Transpose", "Reshape", "Flatten", "Slice", "Pad", "Resize", "Gather"):
        case "Transpose":
            g.add("Transpose", g.tip, perm=[0, *g.random.sample(range(1, rank), rank - 1)])
        case "Reshape":
            g.add("Reshape", g.tip, [0, 0, -1])
        case "Flatten":
            g.add("Flatten", g.tip)
        case "Slice":
            g.add("Slice", g.tip, *g.pick([[0], [99], [-1], [2]], [[-1], [-99], [1], [-1]]))
        case "Pad":
            pads = [0] * (rank - 1) + [1] + [0] * (rank - 1) + [g.pick(0, 2)]
            g.add("Pad", g.tip, pads, mode=g.pick("constant", "edge"))
        case "Resize" if rank == 4:
            scales = np.float32([1, 1, *g.each_axis(1.5, 2)])
            g.add("Resize", g.tip, "", scales, mode=g.pick("nearest", "linear"))
        case "Gather":
            g.add("Gather", g.tip, [0, -1, g.shape[1] // 2], axis=1)


STEPS = [layer, activation, join, pooling, rearrangement] * 2
STEPS += [deconvolution, normalisation, reduction, gate, attention]
