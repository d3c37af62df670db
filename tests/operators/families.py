"""Seeded networks that put one operator, with drawn attributes, between two INT8 layers."""

import numpy as np

from tests.backends import random_graphs
from tests.backends.random_graphs import RandomGraph


class Sandwich(RandomGraph):
    opset = 19

    def __init__(self, seed, filling):
        self.filling = filling
        super().__init__(seed)

    def draw_sample(self):
        axes = 1 if self.filling is recurrence else self.pick(1, 2, 2, 2, 2, 3)
        return (self.pick(2, 3, 8), *(self.random.randint(4, 11 - axes) for _ in range(axes)))

    def grow(self):
        pointwise(self, self.pick(4, 6, 16))
        while not self._fill():
            pass
        return [self.tip]

    def _fill(self):
        """Try one draw. It is taken back if ONNX Runtime makes no sense of it."""
        before = list(self.lines), dict(self.weights), self.tip
        try:
            self.filling(self)
            if self.probe.size and np.abs(self.probe).max() < 1e6:
                pointwise(self, 5)
                return True
        except Exception as error:  # ONNX Runtime's errors share no base class.
            if not type(error).__module__.startswith("onnxruntime"):
                raise
        self.lines, self.weights, self.tip = before
        return False


class Head(RandomGraph):
    """How classifiers end, with as many channels as fill whole vectors, on maps of odd sizes."""

    def draw_sample(self):
        side = self.pick(3, 5, 7, 7, 9)
        return (self.pick(8, 16, 24, 32, 64), side, self.pick(side, side, 4, 11))

    def grow(self):
        for _ in range(self.pick(1, 1, 2)):
            pointwise(self, self.pick(16, 17, 32, 48, 64))
            self.add(self.pick("Relu", "Relu", "Identity"), self.tip)
        self.pick(random_graphs.join, random_graphs.pooling, *[lambda g: None] * 2)(self)
        self.add(self.pick("GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"), self.tip)
        self.add("Flatten", self.tip)
        for _ in range(self.pick(1, 2)):
            random_graphs.dense(self)
        return [self.tip]


def pointwise(g, channels):
    weights = g.weight(channels, g.shape[1], *[1] * g.spatial_axes, scale=g.shape[1] ** -0.5)
    g.add("Conv", g.tip, weights, g.weight(channels))


def _windows(g, kernel):
    """Attributes that place windows. Runtimes disagree on what SAME means for sparse ones."""
    if g.pick(1, 0, 0):
        strides = [min(size, g.pick(1, 2, 3)) for size in kernel]
        return {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID"), "strides": strides}
    return {
        "pads": [g.random.randrange(size) for size in kernel * 2],
        "strides": g.each_axis(1, 2, 2, 3),
        "dilations": g.each_axis(*g.pick([1], [1, 2])),
    }


def convolution(g):
    channels, kernel = g.shape[1], g.each_axis(1, 2, 3, 3, 4)
    group, each = g.pick(1, 1, 2, channels), g.pick(1, 2, 3)
    options, scale = _windows(g, kernel), (np.prod(kernel) * channels / group) ** -0.5
    if g.pick(1, 1, 0):
        name, shape = "Conv", (group * each, channels // group)
    else:
        name, shape = "ConvTranspose", (channels, each)
        if "pads" in options and g.pick(1, 0, 0):
            del options["pads"]
            sizes = zip(g.shape[2:], options["strides"], kernel, options["dilations"], strict=True)
            whole = [(size - 1) * step + (k - 1) * gap + 1 for size, step, k, gap in sizes]
            g.declared[2:] = g.sample[1:]  # One size of output suits one size of input.
            options["output_shape"] = [size - g.pick(0, 1, 2) for size in whole]
        elif "pads" in options:
            options["output_padding"] = [g.random.randrange(step) for step in options["strides"]]
    weights, bias = g.weight(*shape, *kernel, scale=scale), g.pick([], [g.weight(group * each)])
    g.add(name, g.tip, weights, *bias, group=group, **options)


def pooling(g):
    name = g.pick("AveragePool", "AveragePool", "AveragePool", "MaxPool", "MaxPool", "LpPool")
    kernel = g.each_axis(1, 2, 3, 3, 4)
    options = _windows(g, kernel)
    extents = (np.array(kernel) - 1) * options.get("dilations", 1) + 1
    if (extents > g.shape[2:]).any():
        return pooling(g)
    if "pads" in options:
        options["ceil_mode"] = g.pick(0, 1, 1)
    if name == "AveragePool":
        options["count_include_pad"] = g.pick(0, 1)
    return g.add(name, g.tip, kernel_shape=kernel, **options)


def resizing(g):
    mode, axes = g.pick("nearest", "nearest", "linear", "linear", "cubic"), len(g.shape)
    ways = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"] * 2
    way = g.pick(*ways, "half_pixel_symmetric", "tf_crop_and_resize")
    options, region = {"mode": mode, "coordinate_transformation_mode": way}, ""
    if mode == "nearest":
        options["nearest_mode"] = g.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    elif way != "tf_crop_and_resize":
        options["antialias"] = g.pick(0, 0, 1)
    if mode == "cubic":
        options |= {"cubic_coeff_a": g.pick(-0.75, -0.5), "exclude_outside": g.pick(0, 1)}
    if way == "tf_crop_and_resize":
        region = np.float32([*g.each_axis(-0.13, 0.21), *g.each_axis(0.83, 1.17)])
    if way == "tf_crop_and_resize" or g.pick(0, 1):
        policy = g.pick("stretch", "stretch", "stretch", "not_larger", "not_smaller")
        options |= {"axes": list(range(2, axes)), "keep_aspect_ratio_policy": policy}
        g.add("Resize", g.tip, region, "", g.each_axis(1, 3, 5, 8, 12, 13), **options)
    else:
        scales = np.float32([1, 1, *g.each_axis(0.4, 0.5, 0.75, 1, 1.5, 1.7, 2, 3)])
        g.add("Resize", g.tip, "", scales, **options)


def padding(g):
    mode = g.pick("constant", "constant", "edge", "reflect", "wrap")
    widths = (0, 1, 2, 3, -1) if mode == "constant" else (0, 1, 2, 3)
    before, after = g.each_axis(*widths), g.each_axis(*widths)
    filler = g.pick("", 0.0, 1.5) if mode == "constant" else ""
    if g.pick(0, 1):
        g.add("Pad", g.tip, before + after, filler, list(range(-g.spatial_axes, 0)), mode=mode)
    else:
        channels = g.pick(0, 0, 1) if mode == "constant" else 0
        pads = [0, channels, *before, 0, 0, *after]
        g.add("Pad", g.tip, pads, *([filler] if filler != "" else []), mode=mode)


def indexing(g):
    x, rank = g.tip, len(g.shape)
    axis = g.pick(*range(1, rank), *range(1 - rank, 0))
    size = g.shape[axis]

    def places(*shape):
        return np.random.default_rng(g.random.getrandbits(32)).integers(-size, size, shape)

    match g.pick("Gather", "Slice", "Slice", "GatherElements", "GatherND", "ScatterND"):
        case "Gather":
            indices = places(g.pick(1, 3, 9)).astype(g.pick(np.int32, np.int64))
            g.add("Gather", x, indices, axis=axis)
        case "Slice":
            start, stop = (g.pick(*range(-size, size), -99, 99) for _ in range(2))
            g.add("Slice", x, [start], [stop], [axis], [g.pick(1, 2, 3, -1, -2)])
        case "GatherElements":
            g.declared = list(g.shapes["x"])
            shape = list(g.shape)
            shape[axis] = g.pick(2, size)
            g.add("GatherElements", x, places(*shape), axis=axis)
        case name:
            g.declared = list(g.shapes["x"])
            order = list(range(rank))
            order[0], order[axis] = order[axis], 0
            rows = g.add("Transpose", x, perm=order)
            if name == "GatherND":
                g.add(name, rows, places(3, 1))
            else:
                chosen = np.array([[0], [g.pick(-1, size - 1, -2)]])
                g.add(name, rows, chosen, g.weight(2, *g.shape[1:], scale=1))
            g.add("Transpose", g.tip, perm=order)


def reduction(g):
    name = g.pick("Max", "Max", "Min", "Mean", "Sum", "L1", "L2", "LogSumExp", "SumSquare")
    if name in ("Max", "Mean") and g.pick(0, 1):
        g.add("GlobalMaxPool" if name == "Max" else "GlobalAveragePool", g.tip)
        return
    axes = g.random.sample(range(2, len(g.shape)), g.random.randint(1, g.spatial_axes))
    axes = g.pick(axes, axes, [1])
    keeps = g.pick(0, 1) if g.spatial_axes > len(axes) and axes != [1] else 1
    g.add(f"Reduce{name}", g.tip, axes, keepdims=keeps)


def recurrence(g):
    name, gates = g.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction, width = g.pick("forward", "reverse", "bidirectional"), g.pick(3, 8)
    ways, features = 1 + (direction == "bidirectional"), g.shape[1]
    options = {"direction": direction, "hidden_size": width}
    inputs = [g.weight(ways, gates * width, size) for size in (features, width)]
    inputs.append(g.pick("", g.weight(ways, 2 * gates * width)))
    if g.pick(1, 0, 0):
        options["clip"] = 0.75
    if name == "GRU":
        options["linear_before_reset"] = g.pick(0, 1)
    if name == "LSTM":
        options["input_forget"] = g.pick(0, 0, 1)
        inputs += g.pick([], ["", "", "", g.weight(ways, 3 * width)])
    if g.pick(1, 0, 0):
        squash = {"LSTM": ["HardSigmoid", "Tanh", "Softsign"], "GRU": ["HardSigmoid", "Tanh"]}
        options["activations"] = squash.get(name, ["HardSigmoid"]) * ways
        options |= {"activation_alpha": [0.3] * ways, "activation_beta": [0.4] * ways}
    g.declared[2] = g.sample[1]
    if isinstance(inputs[-1], str):
        inputs.pop()
    g.add(name, g.add("Transpose", g.tip, perm=[2, 0, 1]), *inputs, **options)
    g.add("Transpose", g.tip, perm=[2, 3, 1, 0])


FAMILIES = {
    **{
        filling.__name__: lambda seed, filling=filling: Sandwich(seed, filling)
        for filling in (convolution, pooling, resizing, padding, indexing, reduction, recurrence)
    },
    "chain": RandomGraph,
    "head": Head,
}
