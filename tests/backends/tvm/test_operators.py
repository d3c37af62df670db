"""The operators between layers: right in any layout, and in 8 bits where they are quantized."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from calib.backends.tvm import TvmBackend
from calib.errors import BackendError
from tests.backends.tvm.graphs import Graph

BRIDGES = {
    "add": lambda g, x: g("Add", x, x),
    "mul": lambda g, x: g("Mul", x, x),
    "concat": lambda g, x: g("Concat", x, x, axis=1),
    "max pool": lambda g, x: g("MaxPool", x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    "average": lambda g, x: g("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "mean": lambda g, x: g("ReduceMean", x, axes=[2, 3]),
}


@pytest.mark.parametrize("name", BRIDGES)
def test_a_bridge_is_one_kernel_from_bytes_to_bytes(quantized, name):
    g = quantized
    x = g.grid(g.conv(g.grid(g.input(1, 3, 7, 5)), 8, 3, 1, 1))
    x = g.grid(BRIDGES[name](g, x), scale=0.0297, zero_point=99)
    y = g.conv(x, 4, 16 if name == "concat" else 8, 1, 1)
    g.check(y)
    assert g.calls(y)[1:4] == [("int8", "uint8"), (None, "uint8"), ("int8", "float32")]


def test_moving_data_keeps_it_in_8_bits(quantized):
    g = quantized
    x = g.grid(g.conv(g.grid(g.input(2, 3, 4, 5)), 6, 3, 1, 1))
    x = g.grid(g("Transpose", x, perm=[0, 2, 3, 1]))
    x = g.grid(g("Squeeze", g.grid(g("Unsqueeze", x, [1])), [1]))
    y = g.linear(g.grid(g("Reshape", x, [2, -1, 6])), 6, 3)
    g.check(y)
    assert g.calls(y) == [(None, "uint8"), ("int8", "uint8"), ("int8", "float32")]


def test_rounding_is_to_even_and_saturates(quantized):
    values = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e10, -np.inf, 3])
    y = quantized.grid(quantized.input(values=values), scale=1, zero_point=128)
    with TvmBackend().open(quantized.program(y), threads=1) as run:
        assert run([values])[0].tolist() == [0, 2, 2, 0, -2, 127, -128, 3]


AFTER_A_LAYER = {
    "softmax": lambda g, x: [g("Softmax", x, axis=axis) for axis in (1, 2, 3)],
    "reductions": lambda g, x: [
        g("ReduceMax", x, axes=[1]),
        g("ReduceSum", x, [2], keepdims=0),
        g("ReduceMean", x, keepdims=0),
        g("ArgMax", x, axis=1),
    ],
    "normalisation": lambda g, x: [
        g("InstanceNormalization", x, g.normal(32), g.normal(32)),
        g("BatchNormalization", x, g.normal(32), g.normal(32), g.normal(32), g.normal(32) ** 2),
        g("LRN", x, size=3),
    ],
    "pieces": lambda g, x: [
        *g("Split", x, [5, 27], axis=1, outputs=2),
        g("Slice", x, [-1], [0], [3], [-2]),
        g("Pad", x, [0, 0, 1, 2, 0, 0, 0, 1]),
        g("Flatten", x),
    ],
    "upsampling": lambda g, x: [
        g("Resize", x, "", np.float32([1, 1, 2, 2]), mode="linear"),
        g("DepthToSpace", x, blocksize=2),
    ],
    "activations": lambda g, x: [
        g("HardSwish", g("PRelu", x, g.normal(32, 1, 1))),
        g("Tanh", g("Mul", x, 30.0)),
        g("Sigmoid", g("Mul", x, 100.0)),
    ],
    "sorting": lambda g, x: g("TopK", x, [2], outputs=2),
    "products": lambda g, x: [g("MatMul", x, x), g("Einsum", x, x, equation="nchw,nkhw->nck")],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AFTER_A_LAYER)
def test_operators_read_a_channels_last_tensor(floating, name):
    g = floating
    g.check(*AFTER_A_LAYER[name](g, g.conv(g.input(2, 3, 12, 12), 32, 3, 1, 1)))


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((4, 3, 2, 2), {"strides": [2, 2]}),
        ((4, 5, 3, 4), {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]}),
        ((4, 3, 3, 3), {"group": 2, "strides": [2, 1], "dilations": [1, 2]}),
    ],
)
def test_transposed_convolution(floating, weights, attributes):
    g = floating
    bias = g.normal(weights[1] * attributes.get("group", 1))
    g.check(g("ConvTranspose", g.input(2, 4, 5, 6), g.weights(*weights), bias, **attributes))


def test_three_dimensional_convolution(floating):
    floating.check(floating.conv(floating.input(1, 2, 5, 6, 9), 3, 2, 3, 3, 3, pads=[1] * 6))


def test_gelu_and_layer_norm_on_rows_of_odd_length(tmp_path):
    g = Graph(tmp_path, opset=20)
    g.check(g("Gelu", g("LayerNormalization", g.input(90, 101), g.normal(101), g.normal(101))))


def test_shapes_that_depend_on_the_data(floating):
    g = floating
    g.check(g("NonZero", g("Relu", g.input(3, 4))))


@pytest.mark.parametrize("condition", [True, False])
def test_branches_read_outer_tensors(floating, condition):
    g = floating
    x = g.conv(g.input(1, 3, 4, 4), 5, 3, 1, 1)

    def branch(op_type):
        output = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op_type, [x], [op_type])], op_type, [], [output])

    flag = g.input(name="flag", values=np.array(condition))
    g.check(g("Relu", g("If", flag, then_branch=branch("Abs"), else_branch=branch("Neg"))))


def test_an_operator_that_tvm_lacks_is_named(floating):
    program = floating.program(floating("Det", floating.input(3, 3), name="<b>"))
    with pytest.raises(BackendError, match=r"no operator Det \(node '<b>'\)"):
        TvmBackend().open(program, threads=1)


def test_a_converter_that_fails_is_named_and_prints_nothing(floating, capsys):
    program = floating.program(floating("Add", floating.input(3), floating.normal(4)))
    with pytest.raises(BackendError, match="cannot import Add"):
        TvmBackend().open(program, threads=1)
    assert capsys.readouterr().out == ""


def test_a_layer_whose_input_follows_from_shapes_alone(quantized):
    g = quantized
    x = g.input(2, 4)
    ones = g("Expand", 1.0, g("Shape", x))
    g.check(g("Add", x, g.linear(g.grid(ones), 4, 4)))


def test_same_padding_where_the_stride_does_not_divide_the_size(floating):
    x, window = floating.input(1, 2, 7, 5), {"kernel_shape": [2, 3], "strides": [2, 2]}
    pools, sides = ("MaxPool", "AveragePool"), ("SAME_UPPER", "SAME_LOWER")
    floating.check(*(floating(op, x, auto_pad=side, **window) for op in pools for side in sides))
